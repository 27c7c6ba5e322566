//! The schedule alone, over gigabytes that are never really downloaded.

use std::collections::VecDeque;

use super::*;
use crate::fetch::file::FileState;

const MIB: u64 = 1 << 20;
const GIB: u64 = 1 << 30;

/// A link that is always faster than the reader, which is the worst case for the spool.
#[derive(Default)]
struct Simulation {
    schedule: Schedule,
    downloaded: u64,
    requests: u64,
    /// The requests that a reader had to wait for from their start.
    misses: u64,
    most_held: u64,
}

impl Simulation {
    /// Files of these sizes, all planned whole.
    fn new(sizes: &[u64]) -> Self {
        let mut simulation = Self::default();
        for (id, &size) in (0..).zip(sizes) {
            let file = FileState::new(Arc::new(HostedFile::imaginary(size)));
            simulation.schedule.files.insert(id, file);
            simulation.schedule.plan(id, std::slice::from_ref(&(0..size)));
        }
        simulation
    }

    fn read(&mut self, id: FileId, mut range: Range<u64>) {
        while !range.is_empty() {
            let file = self.schedule.file(id).unwrap();
            let Some(piece) = file.piece_at(range.start).map(|piece| piece.range.clone()) else {
                if !file.unasked.contains(&range.start) {
                    file.guess(range.clone());
                }
                self.misses += 1;
                self.schedule.focus = (id, range.start);
                let request = self.schedule.request(id, range.start);
                self.run(request);
                continue;
            };
            let end = piece.end.min(range.end);
            self.schedule.note_read(id, piece.start, range.start..end);
            self.run(None);
            range.start = end;
        }
    }

    /// Carries out `first`, and all that the schedule then asks for.
    fn run(&mut self, first: Option<Request>) {
        let mut running = VecDeque::from_iter(first);
        loop {
            running.extend(std::iter::from_fn(|| self.schedule.request_ahead()));
            assert!(running.len() <= CONNECTIONS);
            let Some(Request { id, pieces, .. }) = running.pop_front() else { return };
            for piece in pieces {
                self.downloaded += piece.end - piece.start;
                self.schedule.file(id).unwrap().receive(&piece, 0).unwrap();
                self.schedule.deliver(id, piece, Spooled::new(Arc::default()));
                while let Some(job) = self.schedule.start_hashing(id) {
                    self.schedule.finish_hashing(id, job);
                }
            }
            let queues = [Queue::Ahead, Queue::Started, Queue::Spent];
            let held = queues.map(|queue| self.schedule.queues.used(queue)).iter().sum();
            self.most_held = self.most_held.max(held);
            self.schedule.requests -= 1;
            self.requests += 1;
        }
    }

    fn are_all_hashed(&self) -> bool {
        self.schedule.files.values().all(|file| matches!(file.hash, Hash::Settled))
    }
}

#[test]
fn shards_are_fetched_ahead_once_and_in_bounded_space() {
    let mut simulation = Simulation::new(&[GIB; 3]);
    for id in 0..3 {
        simulation.read(id, 0..GIB);
    }
    assert_eq!((simulation.downloaded, simulation.requests), (3 * GIB, 3 * GIB / REQUEST));
    assert_eq!(simulation.misses, 1);
    assert!((READ_AHEAD..=330 * MIB).contains(&simulation.most_held), "{}", simulation.most_held);
    assert!(simulation.are_all_hashed());
}

#[test]
fn several_models_read_in_step_share_the_room() {
    let mut simulation = Simulation::new(&[GIB; 4]);
    for offset in (0..GIB).step_by(MIB as usize) {
        for id in 0..4 {
            simulation.read(id, offset..offset + MIB);
        }
    }
    assert_eq!(simulation.downloaded, 4 * GIB);
    assert!(simulation.misses <= 4 && simulation.most_held <= 512 * MIB);
}

#[test]
fn a_large_tensor_read_across_its_rows_is_fetched_once() {
    let mut simulation = Simulation::new(&[2 * GIB]);
    simulation.schedule.queues.largest_tensor = GIB;
    for tensor in [0, GIB] {
        for column in (0..MIB).step_by(MIB as usize / 4) {
            for start in (tensor + column..tensor + GIB).step_by(MIB as usize) {
                simulation.read(0, start..start + MIB / 4);
            }
        }
    }
    assert_eq!(simulation.downloaded, 2 * GIB);
}

#[test]
fn reading_against_the_plan_stays_bounded_and_keeping_fetches_nothing_twice() {
    for keeps_all in [false, true] {
        let mut simulation = Simulation::new(&[2 * GIB]);
        simulation.schedule.keeps_all = keeps_all;
        // Twice through all the tensors, in a scattered order.
        for tensor in (0..256).map(|step| step * 37 % 128) {
            simulation.read(0, tensor * 16 * MIB..(tensor + 1) * 16 * MIB);
        }
        if keeps_all {
            assert_eq!(simulation.downloaded, 2 * GIB);
            assert!(simulation.are_all_hashed());
        } else {
            assert!(simulation.most_held <= 512 * MIB && simulation.downloaded <= 6 * GIB);
        }
    }
}

#[test]
fn a_planned_range_that_is_never_read_does_not_stop_fetching_ahead() {
    let mut simulation = Simulation::new(&[GIB, 2 * GIB]);
    simulation.read(0, 0..MIB);
    simulation.read(1, 0..GIB);
    assert!(simulation.downloaded >= GIB + 2 * (READ_AHEAD - 2 * REQUEST));
}
