//! Roll: turn commands that repeat into loops.
//!
//! Two commands are alike if they differ only in [numbers](exchange_numbers) such as addresses. The
//! tiles of a region are, and so are the blocks of a model. A loop keeps one trip, and how each of
//! its numbers goes on.

use std::ops::Range;

use rustc_hash::FxHashMap;

use crate::graph::kernel::Kernel;
use crate::plan::executable::{Change, Loop, Progression, exchange_numbers};
use crate::plan::{Block, Command};

/// A trip is a submission of its own, so a shorter period is taken several times in each.
const MIN_BODY: usize = 128;

/// Fewer trips save too little.
const MIN_TRIPS: usize = 3;

/// How many of a command's next likenesses are tried as the start of a second period.
const PERIODS_TRIED: usize = 64;

pub(super) fn roll(mut flat: Block, kernels: &[Kernel]) -> Vec<Loop> {
    let count = flat.commands.len();
    if count < MIN_BODY * MIN_TRIPS {
        return vec![Loop::once(flat)];
    }
    let numbers = Numbers::take_from(&mut flat);
    let likenesses = Likenesses::new(&flat, kernels);
    let mut stretches: Vec<(Range<usize>, usize)> = Vec::new();
    let mut start = 0;
    while start < count {
        let (len, trips) = likenesses.longest_loop(start).unwrap_or((1, 1));
        match stretches.last_mut() {
            Some((straight, 1)) if trips == 1 => straight.end += len,
            _ => stretches.push((start..start + len, trips)),
        }
        start += len * trips;
    }

    let mut launches = flat.launches.into_iter().zip(flat.purposes);
    let make_loop = |(first_trip, trips): (Range<usize>, usize)| {
        let mut body = Block::default();
        for &command in &flat.commands[first_trip.clone()] {
            match command {
                Command::Launch(_) => {
                    let (launch, purpose) = launches.next().expect("a command names each launch");
                    body.push(launch, purpose);
                }
                other => body.commands.push(other),
            }
        }
        launches.by_ref().take(body.launches.len() * (trips - 1)).for_each(drop);
        let changes = numbers.put_back(&mut body, first_trip, trips);
        Loop { body, trips, changes }
    };
    stretches.into_iter().map(make_loop).collect()
}

/// The numbers of all commands.
struct Numbers {
    all: Vec<i64>,
    /// Where those of each command begin, and where the last end.
    starts: Vec<usize>,
}

impl Numbers {
    /// Leaves zeros in their place.
    fn take_from(block: &mut Block) -> Self {
        let (mut all, mut starts) = (Vec::new(), vec![0]);
        for command in 0..block.commands.len() {
            exchange_numbers(block, command, &mut |number| {
                all.push(number);
                0
            });
            starts.push(all.len());
        }
        Self { all, starts }
    }

    /// Gives a body the numbers of its first trip, and returns how they change in the others.
    fn put_back(&self, body: &mut Block, first_trip: Range<usize>, trips: usize) -> Vec<Change> {
        let (first, end) = (self.starts[first_trip.start], self.starts[first_trip.end]);
        let mut own = self.all[first..end].iter();
        for command in 0..body.commands.len() {
            exchange_numbers(body, command, &mut |_| {
                *own.next().expect("it has as many as before")
            });
        }
        let change = |position: usize| {
            let in_trip = |trip: usize| self.all[first + trip * (end - first) + position];
            let step = |trip: usize| in_trip(trip).wrapping_sub(in_trip(trip - 1));
            let progression = match (2..trips).all(|trip| step(trip) == step(1)) {
                true if step(1) == 0 => return None,
                true => Progression::Linear(step(1)),
                false => Progression::Listed((0..trips).map(in_trip).collect()),
            };
            Some(Change { position, progression })
        };
        (0..end - first).filter(|_| trips > 1).filter_map(change).collect()
    }
}

/// The commands as a string in which alike ones are the same letter.
struct Likenesses {
    letters: Vec<usize>,
    /// For each command, the next with its letter.
    next: Vec<Option<usize>>,
    /// For each command, whether a chain or an epilogue joins it to the one before.
    is_joined: Vec<bool>,
    /// A polynomial hash of each prefix, and the powers of its base.
    prefixes: Vec<u64>,
    powers: Vec<u64>,
}

impl Likenesses {
    fn new(blank: &Block, kernels: &[Kernel]) -> Self {
        const BASE: u64 = 0x9E37_79B9_7F4A_7C15;
        let (mut alphabet, mut joined_until) = (FxHashMap::default(), 0);
        let (mut letters, mut is_joined) = (Vec::new(), Vec::new());
        let (mut prefixes, mut powers) = (vec![0u64], vec![1u64]);
        for (at, &command) in blank.commands.iter().enumerate() {
            is_joined.push(at < joined_until);
            let (command, launch) = match command {
                Command::Launch(id) => (None, Some((&blank.launches[id], &blank.purposes[id]))),
                other => (Some(other), None),
            };
            if let Some((launch, _)) = launch {
                let chained = launch.chain.map_or(0, |chain| kernels[chain.kernel].stages.len());
                let with_epilogue = launch.with_epilogue.as_ref().map_or(0, |_| 2);
                joined_until = joined_until.max(at + chained.max(with_epilogue));
            }
            let unused = alphabet.len();
            let letter = *alphabet.entry((command, launch, is_joined[at])).or_insert(unused);
            letters.push(letter);
            prefixes.push(prefixes[at].wrapping_mul(BASE).wrapping_add(letter as u64));
            powers.push(powers[at].wrapping_mul(BASE));
        }
        let (mut next, mut latest) = (vec![None; letters.len()], vec![None; alphabet.len()]);
        for (at, &letter) in letters.iter().enumerate().rev() {
            next[at] = latest[letter].replace(at);
        }
        Self { letters, next, is_joined, prefixes, powers }
    }

    /// Whether the `len` commands from `start` are followed by as many alike ones, `times` over.
    fn hashes_repeat(&self, start: usize, len: usize, times: usize) -> bool {
        let hash = |from: usize, len: usize| {
            self.prefixes[from + len]
                .wrapping_sub(self.prefixes[from].wrapping_mul(self.powers[len]))
        };
        start + len * (times + 1) <= self.letters.len()
            && hash(start, len * times) == hash(start + len, len * times)
    }

    /// The length of the body and the trips of the loop from `start` that saves most.
    fn longest_loop(&self, start: usize) -> Option<(usize, usize)> {
        let first_alike = self.next[start].filter(|_| !self.is_joined[start]);
        let alike = std::iter::successors(first_alike, |&at| self.next[at]);
        let periods = alike.take(PERIODS_TRIED).map(|at| at - start);
        let bodies = periods.map(|period| MIN_BODY.next_multiple_of(period));
        let loops =
            bodies.filter(|&len| self.hashes_repeat(start, len, MIN_TRIPS - 1)).map(|len| {
                (
                    len,
                    (MIN_TRIPS..)
                        .find(|&times| !self.hashes_repeat(start, len, times))
                        .unwrap_or(0),
                )
            });
        let (len, trips) = loops.max_by_key(|&(len, trips)| len * (trips - 1))?;
        // Hashes can collide.
        let mut each = self.letters[start..start + len * trips].chunks(len);
        let is_exact = each.all(|trip| trip == &self.letters[start..start + len]);
        is_exact.then_some((len, trips))
    }
}
