//! A large fleet under a skewed load, placed by [`Placement`] and by chance.
//!
//! Time is counted in creates. At 100 a second, reports are 5 seconds apart, a start takes a second,
//! and a sandbox lives for up to 13 minutes, which fills about 60% of the fleet.

use std::collections::{BTreeMap, VecDeque};

use super::*;

const HOSTS: usize = 1000;
const CREATES: usize = 100_000;
const IMAGES: usize = 2000;
const BASES: usize = 10;
const SLOTS: usize = 64;
const CONCURRENT_BOOTS: u64 = 8;
const CACHE_MB: u64 = 100_000;
const REPORT_INTERVAL: usize = 500;
const START_TIME: usize = 100;
const LONGEST_LIFE: usize = 78_000;

struct Dice(u64);

impl Dice {
    fn below(&mut self, bound: usize) -> usize {
        self.0 += 1;
        usize::try_from(mix(self.0) % bound as u64).unwrap()
    }
}

#[derive(Clone, Copy, PartialEq)]
struct Layer {
    id: usize,
    mb: u64,
}

/// One of a few bases of 300 MB, under a layer of the image's own of 50 to 950 MB.
fn layers(image: usize) -> [Layer; 2] {
    let own = Layer { id: BASES + image, mb: 50 + mix(image as u64) % 900 };
    [Layer { id: image % BASES, mb: 300 }, own]
}

#[derive(Clone, Default)]
struct Machine {
    /// Least recently used first.
    cache: VecDeque<Layer>,
    sandboxes: usize,
    start_times: Vec<usize>,
}

impl Machine {
    fn report(&self, id: usize, now: usize) -> Host {
        let starts = self.start_times.iter().rev().take_while(|&&time| time + START_TIME > now);
        let (load, starts) = (self.sandboxes as f64 / SLOTS as f64, starts.count() as u64);
        Host { id: id as u64, load, starts, concurrent_boots: CONCURRENT_BOOTS }
    }

    fn missing_mb(&self, image: usize) -> u64 {
        layers(image).iter().filter(|layer| !self.cache.contains(layer)).map(|it| it.mb).sum()
    }

    fn start(&mut self, image: usize, now: usize) {
        self.cache.retain(|layer| !layers(image).contains(layer));
        self.cache.extend(layers(image));
        while self.cache.iter().map(|layer| layer.mb).sum::<u64>() > CACHE_MB {
            self.cache.pop_front();
        }
        self.sandboxes += 1;
        self.start_times.push(now);
    }
}

#[derive(Debug, Default)]
struct Outcome {
    fetched_mb: u64,
    most_sandboxes: usize,
    most_starts: u64,
}

fn simulate(mut place: impl FnMut(usize, &[Machine], usize) -> usize) -> Outcome {
    // Zipf's law: the image of rank n is asked for 1/n as often as the first.
    let popularity = (1..=IMAGES).scan(0, |sum, rank| {
        *sum += 1_000_000 / rank;
        Some(*sum)
    });
    let popularity: Vec<usize> = popularity.collect();
    let (mut dice, mut outcome) = (Dice(0), Outcome::default());
    let (mut machines, mut ends) =
        (vec![Machine::default(); HOSTS], BTreeMap::<_, Vec<usize>>::new());
    for now in 0..CREATES {
        for id in ends.remove(&now).unwrap_or_default() {
            machines[id].sandboxes -= 1;
        }
        let draw = dice.below(popularity[IMAGES - 1]);
        let image = popularity.partition_point(|&sum| sum <= draw);
        let id = place(image, &machines, now);
        let machine = &mut machines[id];
        outcome.fetched_mb += machine.missing_mb(image);
        machine.start(image, now);
        outcome.most_sandboxes = outcome.most_sandboxes.max(machine.sandboxes);
        outcome.most_starts = outcome.most_starts.max(machine.report(id, now).starts);
        ends.entry(now + 1 + dice.below(LONGEST_LIFE)).or_default().push(id);
    }
    outcome
}

#[test]
fn placement_fetches_a_fifth_of_what_chance_does_and_overloads_no_host() {
    let mut dice = Dice(1 << 32);
    let by_chance = simulate(|_, _, _| dice.below(HOSTS));

    let mut reports = Vec::new();
    let placed = simulate(|image, machines, now| {
        if now % REPORT_INTERVAL == 0 {
            reports = (0..HOSTS).map(|id| machines[id].report(id, now)).collect();
        }
        let placement = Placement::new(&format!("image-{image}"), &reports);
        let sample = placement.shortlist(&reports).into_iter().take(SAMPLE);
        let cost = |&id: &usize| {
            // As in a gateway, an answer is also the host's newest report.
            reports[id] = machines[id].report(id, now);
            placement.cost(&reports[id], machines[id].missing_mb(image))
        };
        sample.min_by_key(cost).unwrap()
    });

    let ratio = by_chance.fetched_mb as f64 / placed.fetched_mb as f64;
    println!("by chance: {by_chance:?}\nplaced: {placed:?}\n{ratio:.1} times fewer bytes");
    assert!(ratio >= 5.);
    assert!(placed.most_sandboxes < SLOTS && placed.most_starts <= CONCURRENT_BOOTS);
}
