//! Spreads operations evenly over managers, changing as few owners as it can.

use itertools::Itertools;

use crate::protocol::operation::OperationId;

/// The operations that need a new owner, and who that is.
pub fn spread<'a>(operations: &[(OperationId, Option<String>)], managers: &[&'a str]) -> Vec<(OperationId, &'a str)> {
    if managers.is_empty() {
        return vec![];
    }
    let held = operations.iter().filter_map(|(_, owner)| owner.as_deref()).counts();
    // The larger shares go to those who already have the most.
    let ranked = managers
        .iter()
        .copied()
        .sorted_by_key(|manager| (std::cmp::Reverse(held.get(manager).copied().unwrap_or(0)), *manager));
    let share = operations.len() / managers.len();
    let spare = operations.len() % managers.len();
    let mut room = ranked.enumerate().map(|(rank, manager)| (manager, share + usize::from(rank < spare))).collect_vec();

    let mut keep = |owner: &Option<String>| {
        room.iter_mut()
            .find(|(manager, left)| Some(*manager) == owner.as_deref() && *left > 0)
            .map(|(_, left)| *left -= 1)
            .is_some()
    };
    let loose = operations.iter().filter(|(_, owner)| !keep(owner)).map(|(id, _)| *id).collect_vec();
    loose.into_iter().zip(room.into_iter().flat_map(|(manager, left)| std::iter::repeat_n(manager, left))).collect()
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
            #[test]
            fn the_spread_is_even_and_changes_the_fewest_owners(
                owners in prop::collection::vec(prop::option::of("[a-e]"), 0..40), live in 1..5usize
            ) {
                let managers = &["a", "b", "c", "d"][..live];
                let mut operations = (0..).map(OperationId).zip(owners).collect_vec();
                let counts = |operations: &[(_, Option<String>)]| managers.iter().map(|id| operations.iter().filter(|(_, owner)| owner.as_deref() == Some(id)).count()).sorted().collect_vec();
    let before = counts(&operations);
    let changes = spread(&operations, managers);
                for (id, owner) in &changes {
                    operations[id.0 as usize].1 = Some(owner.to_string());
                }
                let after = counts(&operations);
                prop_assert_eq!(after.iter().sum::<usize>(), operations.len());
                prop_assert!(after[live - 1] - after[0] <= 1);
                prop_assert_eq!(changes.len(), after.iter().zip(&before).map(|(after, before)| after.saturating_sub(*before)).sum::<usize>());
                prop_assert_eq!(spread(&operations, managers), []);
            }
        }
}
