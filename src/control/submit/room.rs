//! What a change of topology does to each pnode's disk, and whether it fits.

use std::collections::BTreeMap;

use bytesize::ByteSize;

use crate::{control::fleet::sizes::Samples, placement::Ring, protocol::topology::Topology};

const USABLE_PERCENT: u64 = 90;

/// Bytes.
pub struct PlannedDisk {
    pub before: u64,
    pub peak: u64,
    pub after: u64,
}

/// For each pnode that was measured, or is new.
pub fn estimate(before: &Ring, after: &Ring, samples: &Samples) -> BTreeMap<String, PlannedDisk> {
    let mut arriving = BTreeMap::<&str, f64>::new();
    let mut leaving = BTreeMap::<&str, f64>::new();
    for ((point, _), bytes) in samples.rows.iter().zip(&samples.stored) {
        let [from, to] = [before, after].map(|ring| ring.locate_point(*point).pnode.name());
        if from != to {
            *leaving.entry(from).or_default() += bytes;
            *arriving.entry(to).or_default() += bytes;
        }
    }
    let planned = after.pnodes().iter().filter_map(|pnode| {
        let name = pnode.name();
        let is_new = before.header().pnode(name).is_none();
        let present = samples.disks.get(name).map(|disk| disk.disk_bytes).or(is_new.then_some(0))?;
        let [arriving, leaving] = [&arriving, &leaving].map(|flows| flows.get(name).map_or(0, |bytes| *bytes as u64));
        let peak = present + arriving;

        Some((name.to_owned(), PlannedDisk { before: present, peak, after: peak - leaving.min(present) }))
    });
    planned.collect()
}

/// A pnode that gains nothing is never a problem, however full it is: the change may be its cure.
pub fn problems(topology: &Topology, disks: &BTreeMap<String, PlannedDisk>, samples: &Samples) -> Vec<String> {
    let stated =
        topology.pnodes.iter().filter_map(|pnode| Some((&pnode.name, pnode.capacity?, disks.get(&pnode.name)?)));
    let overfull =
        stated.filter(|(_, capacity, disk)| disk.peak > disk.before && disk.peak > capacity / 100 * USABLE_PERCENT);
    let describe = |(pnode, capacity, disk): (_, u64, &PlannedDisk)| {
        let [peak, capacity] = [disk.peak, capacity].map(|bytes| ByteSize(bytes).display().si());
        format!(
            "pnode {pnode}: it would hold about {peak}, which is over {USABLE_PERCENT}% of its capacity of {capacity}; \
             lower its weight, or give it more room"
        )
    };
    let unmeasured = samples.unmeasured.iter().filter(|_| topology.states_capacity());
    let unchecked = unmeasured
        .map(|pnode| format!("pnode {pnode}: its size could not be measured, so capacities cannot be checked"));
    overfull.map(describe).chain(unchecked).collect()
}
