//! Decides which vnodes move. It is a pure function of the ring and the weights: the order of the
//! pnodes is irrelevant, and planning again after a finished plan moves nothing.
//!
//! A vnode moves only if that brings its two pnodes closer to their shares of the point space.
//! With vnodes of one width, this reaches the quotas of the largest-remainder method in the fewest
//! moves, and a tie stays with whoever holds the vnode.

use std::collections::{BTreeMap, BTreeSet};

use itertools::Itertools;

use super::{Entry, Header, Pnode, Point, Ring, Slot, Vnode, VnodeId};

/// Weights count to six decimal places, so that ties are exact.
pub(crate) const WEIGHT_STEP: f64 = 1e-6;
/// Widths this close differ only by rounding.
const SAME_WIDTH: u128 = 64;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Move {
    pub vnode: Vnode,
    pub to: Slot,
}

/// What one pnode holds: how many movable vnodes of each width, and the width of all it has.
#[derive(Clone, Default)]
struct Holding {
    movable: BTreeMap<u128, usize>,
    width: u128,
}

impl Holding {
    fn add(&mut self, width: u128, count: usize) {
        *self.movable.entry(width).or_default() += count;
        self.width += width * count as u128;
    }

    fn take(&mut self, width: u128) {
        self.width -= width;
        if let Some(count) = self.movable.remove(&width).filter(|count| *count > 1) {
            self.movable.insert(width, count - 1);
        }
    }
}

fn by_name(header: &Header) -> Vec<&Pnode> {
    header.pnodes.iter().sorted_by_key(|pnode| &pnode.name).collect()
}

fn steps(pnode: &Pnode) -> i128 {
    (pnode.weight / WEIGHT_STEP).round() as i128
}

/// Shifts vnodes between `holdings` until no single move would improve the balance.
fn balance(holdings: &mut [Holding], weights: &[i128]) {
    let total_weight: i128 = weights.iter().sum();
    let total_width: u128 = holdings.iter().map(|holding| holding.width).sum();
    // What a pnode holds above its share, times the total weight so that it stays whole.
    let scaled = |width: u128| width as i128 * total_weight;
    let excess = |holdings: &[Holding], at: usize| scaled(holdings[at].width) - total_width as i128 * weights[at];
    let mut ranked: BTreeSet<_> =
        (0..weights.len()).filter(|at| weights[*at] > 0).map(|at| (excess(holdings, at), at)).collect();

    for drained in (0..weights.len()).filter(|at| weights[*at] == 0) {
        while let Some((&width, _)) = holdings[drained].movable.last_key_value() {
            let Some((_, neediest)) = ranked.pop_first() else { return };
            holdings[drained].take(width);
            holdings[neediest].add(width, 1);
            ranked.insert((excess(holdings, neediest), neediest));
        }
    }

    while let Some(&(lowest, neediest)) = ranked.first() {
        let gift = ranked.iter().rev().find_map(|&(over, donor)| {
            let gap = over - lowest;
            let mut helpful = holdings[donor].movable.keys().copied().take_while(|width| scaled(*width) < gap);
            let narrowest = helpful.next()?;
            // The widest that does not overshoot keeps the number of moves down.
            Some((over, donor, helpful.filter(|width| 2 * scaled(*width) <= gap).last().unwrap_or(narrowest)))
        });
        let Some((over, donor, width)) = gift else { return };
        ranked.remove(&(over, donor));
        ranked.remove(&(lowest, neediest));
        holdings[donor].take(width);
        holdings[neediest].add(width, 1);
        ranked.extend([donor, neediest].map(|at| (excess(holdings, at), at)));
    }
}

/// The vnodes of a new ring. Each pnode gets one unbroken run, which keeps fences and listings small.
pub(crate) fn first_entries(header: &Header, count: u32) -> Vec<Entry> {
    let pnodes = by_name(header);
    let weights: Vec<_> = pnodes.iter().map(|pnode| steps(pnode)).chain([0]).collect();
    let mut holdings = vec![Holding::default(); weights.len()];
    holdings[pnodes.len()].add(1, count as usize);
    balance(&mut holdings, &weights);
    let owners = pnodes
        .iter()
        .zip(&holdings)
        .flat_map(|(pnode, holding)| std::iter::repeat_n(pnode.slot, holding.width as usize));
    owners.zip(0..count).map(|(slot, id)| Entry::new(Point::even_start(id, count), VnodeId(id), slot)).collect()
}

/// The moves that balance `ring` by the weights in its header, in order of point.
pub(crate) fn plan(ring: &Ring) -> Vec<Move> {
    let pnodes = by_name(ring.header());
    let rank: BTreeMap<_, _> = pnodes.iter().enumerate().map(|(at, pnode)| (pnode.slot, at)).collect();
    let widths = width_classes(ring);

    let mut before = vec![Holding::default(); pnodes.len()];
    for vnode in ring.vnodes() {
        let holding = &mut before[rank[&vnode.entry.slot]];
        let width = widths[&vnode.range.width()];
        if vnode.entry.mode.can_move() {
            holding.add(width, 1);
        } else {
            holding.width += width;
        }
    }
    let mut after = before.clone();
    balance(&mut after, &pnodes.iter().map(|pnode| steps(pnode)).collect_vec());

    // Each pnode keeps its first vnodes, and each taker is served in turn, so runs stay long.
    let mut takers = BTreeMap::<u128, Vec<(Slot, usize)>>::new();
    for (at, pnode) in pnodes.iter().enumerate().rev() {
        for (width, count) in &after[at].movable {
            let gained = count.saturating_sub(before[at].movable.get(width).copied().unwrap_or(0));
            takers.entry(*width).or_default().extend((gained > 0).then_some((pnode.slot, gained)));
        }
    }
    let assign = |vnode: Vnode| {
        let kept = &mut after[rank[&vnode.entry.slot]];
        let width = widths[&vnode.range.width()];
        if kept.movable.contains_key(&width) {
            kept.take(width);
            return None;
        }
        let waiting = takers.get_mut(&width)?;
        let (to, wanted) = waiting.pop()?;
        waiting.extend((wanted > 1).then_some((to, wanted - 1)));
        Some(Move { vnode, to })
    };
    ring.vnodes().filter(|vnode| vnode.entry.mode.can_move()).filter_map(assign).collect()
}

/// Maps each width in the ring to the narrowest that is the same but for rounding.
fn width_classes(ring: &Ring) -> BTreeMap<u128, u128> {
    let widths: BTreeSet<_> = ring.vnodes().map(|vnode| vnode.range.width()).dedup().collect();
    let classes = widths.into_iter().scan(0, |class, width| {
        if *class == 0 || width - *class > SAME_WIDTH {
            *class = width;
        }
        Some((width, *class))
    });
    classes.collect()
}

#[cfg(test)]
mod tests {
    use jiff::Timestamp;
    use proptest::prelude::*;

    use super::*;
    use crate::placement::{Edit, Mode, fixtures};

    fn edited(ring: &Ring, edit: Edit) -> Ring {
        ring.next(edit, Timestamp::UNIX_EPOCH).unwrap().0
    }

    fn reweighted(ring: &Ring, weights: &[f64]) -> Ring {
        let mut weights = weights.to_vec();
        weights.resize(weights.len().max(ring.pnodes().len()), 0.0);
        edited(ring, Edit { header: Some(fixtures::header(&weights)), ..Edit::default() })
    }

    fn settled(ring: &Ring) -> Ring {
        let upserts = plan(ring).iter().map(|step| Entry { slot: step.to, ..step.vnode.entry }).collect();
        edited(ring, Edit { upserts, ..Edit::default() })
    }

    fn weights() -> impl Strategy<Value = Vec<f64>> {
        let weight = prop_oneof![
            Just(0.0),
            Just(1.0),
            (1..12u32).prop_map(|halves| f64::from(halves) / 2.0),
            (1..9000u32).prop_map(|n| f64::from(n) / 1000.0)
        ];
        prop::collection::vec(weight, 1..12)
            .prop_filter("some weight", |weights| weights.iter().any(|weight| *weight > 0.0))
    }

    #[test]
    fn worked_examples() {
        assert_eq!(plan(&reweighted(&fixtures::ring(64, &[1.0; 4]), &[1.0; 5])).len(), 12);
        assert_eq!(fixtures::ring(8, &[1.0, 1.0, 1.5]).counts(), [2, 2, 4]);
        let grown = settled(&reweighted(&fixtures::ring(16_384, &[1.0; 200]), &[1.0; 201]));
        assert!(grown.counts().iter().all(|count| (81..=82).contains(count)));
    }

    #[test]
    fn a_disabled_vnode_stays_where_it_is() {
        let ring = fixtures::ring(4, &[1.0, 1.0]);
        let upserts = vec![Entry { mode: Mode::Disabled, ..ring.vnode_at(Point::MAX).entry }];
        let ring = reweighted(&edited(&ring, Edit { upserts, ..Edit::default() }), &[1.0, 0.0]);
        assert_eq!(plan(&ring).iter().map(|step| step.vnode.entry.id.0).collect_vec(), [2]);
    }

    proptest! {
            #[test]
            fn quotas_are_by_largest_remainder_in_the_fewest_moves(count in 1..400u32, old in weights(), new in weights()) {
                let ring = reweighted(&fixtures::ring(count, &old), &new);
    let before = ring.counts();
    let after = settled(&ring).counts();

                let weights = ring.pnodes().iter().map(steps).collect_vec();
                let total: i128 = weights.iter().sum();
                let mut quotas = weights.iter().map(|weight| (weight * i128::from(count) / total) as u64).collect_vec();
                let claim = |at: &usize| (weights[*at] * i128::from(count) % total, before[*at] > quotas[*at]);
                let ranked = (0..weights.len()).sorted_by_key(claim).rev().collect_vec();
                let spare = (u64::from(count) - quotas.iter().sum::<u64>()) as usize;
                ranked[..spare].iter().for_each(|at| quotas[*at] += 1);
                let fewest: u64 = before.iter().zip(&quotas).map(|(held, quota)| held.saturating_sub(*quota)).sum();

                prop_assert_eq!(plan(&ring).len() as u64, fewest);
                for (held, weight) in after.iter().zip(&weights) {
                    prop_assert!((i128::from(*held) * total - weight * i128::from(count)).abs() < total);
                }
                prop_assert_eq!(plan(&settled(&ring)), []);
            }

            #[test]
            fn the_order_of_pnodes_is_irrelevant(count in 1..200u32, old in weights(), new in weights(), seed: u64) {
                let named_moves = |order: &[usize]| {
                    let header = |weights: &[f64]| {
                        let mut header = Header::default();
                        order.iter().for_each(|at| header.put_pnode(&format!("p{at}"), vec![], weights.get(*at).copied().unwrap_or(0.0)));
                        header
                    };
                    let first = Ring::first(header(&old), first_entries(&header(&old), count), Default::default(), Timestamp::UNIX_EPOCH).unwrap();
                    let ring = settled(&edited(&first, Edit { header: Some(header(&new)), ..Edit::default() }));
                    [first, ring].map(|ring| ring.entries().map(|entry| ring.owner(entry).name.clone()).collect_vec())
                };
                let mut order = (0..12).collect_vec();
                let expected = named_moves(&order);
                fastrand::Rng::with_seed(seed).shuffle(&mut order);
                prop_assert_eq!(named_moves(&order), expected);
            }

            #[test]
            fn uneven_vnodes_balance_by_width_and_settle(
                cuts in prop::collection::btree_set(1..u64::MAX, 0..80), old in weights(), new in weights()
            ) {
                let ring = fixtures::ring(16, &old);
                let upserts = cuts.iter().zip(16..).map(|(cut, id)| Entry::new(Point(*cut), VnodeId(id), ring.locate_point(Point(*cut)).entry.slot)).collect();
                let ring = settled(&reweighted(&edited(&ring, Edit { upserts, ..Edit::default() }), &new));

                prop_assert_eq!(plan(&ring), []);
                let widest = ring.vnodes().map(|vnode| vnode.range.share()).fold(0.0, f64::max);
                let total: f64 = new.iter().sum();
                for pnode in ring.pnodes() {
                    let held: f64 = ring.vnodes().filter(|vnode| vnode.entry.slot == pnode.slot).map(|vnode| vnode.range.share()).sum();
                    prop_assert!((held - pnode.weight / total).abs() <= widest + 1e-9);
                    prop_assert!(pnode.weight > 0.0 || held == 0.0);
                }
            }
        }
}
