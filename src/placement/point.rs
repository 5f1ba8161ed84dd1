//! Positions on the ring, and inclusive ranges of them.

use std::{fmt, str::FromStr};

use itertools::Itertools;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

/// A position on the ring, written as 16 hex digits.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize, ToSchema)]
#[serde(into = "String", try_from = "String")]
#[schema(value_type = String, pattern = "^[0-9a-fA-F]{16}$")]
pub struct Point(pub u64);

/// The text was not a point.
#[derive(Debug, thiserror::Error)]
#[error("{0:?} is not a point; write 16 hex digits, such as 8000000000000000")]
pub struct PointError(String);

impl Point {
    /// The first point of the ring.
    pub const MIN: Self = Self(0);
    /// The last point of the ring.
    pub const MAX: Self = Self(u64::MAX);

    /// The first point `p` for which `(p × count) >> 64` is `index`.
    pub(crate) fn even_start(index: u32, count: u32) -> Self {
        Self((u128::from(index) << 64).div_ceil(u128::from(count)) as u64)
    }

    /// The top bit is flipped so that `bigint` order is point order.
    pub(crate) fn to_bigint(self) -> i64 {
        (self.0 ^ (1 << 63)).cast_signed()
    }

    pub(crate) fn from_bigint(value: i64) -> Self {
        Self(value.cast_unsigned() ^ (1 << 63))
    }

    pub(crate) fn next(self) -> Option<Self> {
        self.0.checked_add(1).map(Self)
    }

    pub(crate) fn previous(self) -> Option<Self> {
        self.0.checked_sub(1).map(Self)
    }
}

impl fmt::Display for Point {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:016x}", self.0)
    }
}

impl fmt::Debug for Point {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl FromStr for Point {
    type Err = PointError;

    fn from_str(text: &str) -> Result<Self, PointError> {
        let mut bytes = [0; 8];
        hex::decode_to_slice(text, &mut bytes).map_err(|_| PointError(text.to_owned()))?;
        Ok(Self(u64::from_be_bytes(bytes)))
    }
}

impl TryFrom<String> for Point {
    type Error = PointError;

    fn try_from(text: String) -> Result<Self, PointError> {
        text.parse()
    }
}

impl From<Point> for String {
    fn from(point: Point) -> Self {
        point.to_string()
    }
}

/// The points from `start` to `end`, both included. It is never empty.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize, ToSchema)]
#[serde(try_from = "Bounds")]
pub struct PointRange {
    pub(crate) start: Point,
    pub(crate) end: Point,
}

#[derive(Deserialize)]
struct Bounds {
    start: Point,
    end: Point,
}

impl TryFrom<Bounds> for PointRange {
    type Error = String;

    fn try_from(Bounds { start, end }: Bounds) -> Result<Self, String> {
        Self::new(start, end).ok_or_else(|| format!("the range starts at {start}, after its end {end}"))
    }
}

impl From<Point> for PointRange {
    fn from(point: Point) -> Self {
        Self { start: point, end: point }
    }
}

impl PointRange {
    /// Every point.
    pub const ALL: Self = Self { start: Point::MIN, end: Point::MAX };

    /// The range between two points, or `None` if `start` is after `end`.
    pub fn new(start: Point, end: Point) -> Option<Self> {
        (start <= end).then_some(Self { start, end })
    }

    /// The first point.
    pub fn start(self) -> Point {
        self.start
    }

    /// The last point.
    pub fn end(self) -> Point {
        self.end
    }

    /// Whether `point` lies in this range.
    pub fn contains(self, point: Point) -> bool {
        self.start <= point && point <= self.end
    }

    pub(crate) fn width(self) -> u128 {
        u128::from(self.end.0 - self.start.0) + 1
    }

    /// The part of the whole ring that this range covers, from 0 to 1.
    pub(crate) fn share(self) -> f64 {
        self.width() as f64 / Self::ALL.width() as f64
    }

    pub(crate) fn intersect(self, other: Self) -> Option<Self> {
        Self::new(self.start.max(other.start), self.end.min(other.end))
    }

    pub(crate) fn overlaps(self, other: Self) -> bool {
        self.intersect(other).is_some()
    }

    /// What is left of this range above `point`.
    pub(crate) fn after(self, point: Point) -> Option<Self> {
        Self::new(point.next()?.max(self.start), self.end)
    }

    /// What is left of this range below `point`.
    pub(crate) fn before(self, point: Point) -> Option<Self> {
        Self::new(self.start, point.previous()?.min(self.end))
    }

    pub(crate) fn from_bigints(start: i64, end: i64) -> Self {
        Self { start: Point::from_bigint(start), end: Point::from_bigint(end) }
    }
}

impl fmt::Display for PointRange {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}-{}", self.start, self.end)
    }
}

impl fmt::Debug for PointRange {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl FromStr for PointRange {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (start, end) = text.split_once('-').ok_or("write a range as START-END, 16 hex digits each")?;
        let point = |text: &str| text.parse::<Point>().map_err(|error| error.to_string());
        Bounds { start: point(start)?, end: point(end)? }.try_into()
    }
}

/// Whether two lists of ranges, each in order, share a point.
pub(crate) fn any_overlap(some: &[PointRange], others: &[PointRange]) -> bool {
    some.iter().any(|range| {
        others.get(others.partition_point(|other| other.end < range.start)).is_some_and(|other| other.overlaps(*range))
    })
}

/// The points of `range` that are in none of `holes`, which are in order.
pub(crate) fn without(range: PointRange, holes: &[PointRange]) -> Vec<PointRange> {
    let mut pieces = vec![];
    let mut rest = Some(range);
    for hole in
        holes[holes.partition_point(|hole| hole.end < range.start)..].iter().take_while(|hole| hole.start <= range.end)
    {
        pieces.extend(rest.and_then(|rest| rest.before(hole.start)));
        rest = rest.and_then(|rest| rest.after(hole.end));
    }
    pieces.extend(rest);
    pieces
}

/// The fewest ranges, in order, that cover the same points.
pub(crate) fn coalesce(ranges: impl IntoIterator<Item = PointRange>) -> Vec<PointRange> {
    ranges
        .into_iter()
        .sorted_unstable()
        .coalesce(|low, high| match low.end.next() {
            Some(next) if next < high.start => Err((low, high)),
            _ => Ok(PointRange { start: low.start, end: low.end.max(high.end) }),
        })
        .collect()
}

/// Joins each range to the one before it, if they touch and have equal values. They must be in order.
pub(crate) fn join_adjacent<T: PartialEq>(
    items: impl IntoIterator<Item = (PointRange, T)>,
) -> impl Iterator<Item = (PointRange, T)> {
    items.into_iter().coalesce(|low, high| match low.0.end.next() == Some(high.0.start) && low.1 == high.1 {
        true => Ok((PointRange { start: low.0.start, end: high.0.end }, low.1)),
        false => Err((low, high)),
    })
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
            #[test]
            fn bigint_order_is_point_order(a: u64, b: u64) {
    let a = Point(a);
    let b = Point(b);
                prop_assert_eq!(a.cmp(&b), a.to_bigint().cmp(&b.to_bigint()));
                prop_assert_eq!(Point::from_bigint(a.to_bigint()), a);
            }

            #[test]
            fn an_even_start_is_the_first_point_of_its_vnode(count in 2..2_000_000u32, pick: u32) {
                let index = 1 + pick % (count - 1);
                let vnode = |point: u64| ((u128::from(point) * u128::from(count)) >> 64) as u32;
                let start = Point::even_start(index, count).0;
                prop_assert_eq!((vnode(start - 1), vnode(start)), (index - 1, index));
            }
        }

    #[test]
    fn only_sixteen_hex_digits_are_a_point() {
        assert_eq!("00000000000000fF".parse::<Point>().unwrap(), Point(255));
        for bad in ["", "ff", "+000000000000001", "00000000000000000", "000000000000000g"] {
            assert!(bad.parse::<Point>().is_err(), "{bad}");
        }
    }

    #[test]
    fn touching_and_overlapping_ranges_coalesce() {
        let range = |start, end| PointRange::new(Point(start), Point(end)).unwrap();
        let merged = coalesce([range(7, u64::MAX), range(0, 1), range(2, 5), range(3, 4), range(9, 9)]);
        assert_eq!(merged, [range(0, 5), range(7, u64::MAX)]);
    }
}
