// SPDX-License-Identifier: GPL-2.0

//! What a run is made of. All of it follows from a seed.

use fastrand::Rng;
use rds_proto::handshake::Offer;
use rds_proto::private_data::Features;
use rds_proto::MIN_RING;

pub const RINGS: [usize; 12] = [MIN_RING, 5, 6, 7, 8, 16, 33, 128, 255, 256, 257, 1024];

#[derive(Clone, Copy, Debug)]
pub enum Module {
    Ours(Offer),
    C {
        flow_control: bool,
        /// It posts before it connects and so has credits to show, which mainline never has.
        posts_early: bool,
    },
}

#[derive(Clone, Copy, Debug)]
pub struct Setup {
    pub module: Module,
    pub send_ring: usize,
    pub receive_ring: usize,
    /// As release 0.1.0 does, it judges a refill by the shortfall from before its window grew.
    pub refills_late: bool,
    /// The passive end must receive before it sends, and both ends before they probe.
    pub is_iwarp: bool,
    /// The cap on receive memory.
    pub memory_limit: usize,
}

impl Setup {
    pub fn ours(extensions: Option<Features>, flow_control: bool, rng: &mut Rng) -> Self {
        let offer = Offer {
            extensions,
            flow_control,
            device_fragment: 4096 << rng.u8(..5),
            may_discard: rng.bool(),
        };
        Self::with_rings(Module::Ours(offer), &RINGS, rng)
    }

    pub fn c(flow_control: bool, posts_early: bool, rng: &mut Rng) -> Self {
        // It refills at half its ring and grants by 16, so with a small ring it starves any peer.
        let rings = if posts_early { &RINGS[6..] } else { &RINGS[..] };
        Self::with_rings(
            Module::C {
                flow_control,
                posts_early,
            },
            rings,
            rng,
        )
    }

    /// What the engines offer.
    pub fn offer(&self) -> Offer {
        match self.module {
            Module::Ours(offer) => offer,
            Module::C { .. } => panic!("the C module makes no such offer"),
        }
    }

    fn with_rings(module: Module, rings: &[usize], rng: &mut Rng) -> Self {
        Self {
            module,
            send_ring: *rng.choice(rings).unwrap(),
            receive_ring: *rng.choice(rings).unwrap(),
            refills_late: false,
            is_iwarp: false,
            memory_limit: usize::MAX,
        }
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Scenario {
    pub seed: u64,
    pub hosts: [Setup; 2],
    /// Drops, outages, long delays, restarts and failed allocations.
    pub faults: bool,
}

impl Scenario {
    /// Either host may get the lower address.
    pub fn new(seed: u64, faults: bool, hosts: impl FnOnce(&mut Rng) -> [Setup; 2]) -> Self {
        let mut rng = Rng::with_seed(!seed);
        let mut hosts = hosts(&mut rng);
        rng.shuffle(&mut hosts);
        Self {
            seed,
            hosts,
            faults,
        }
    }

    /// The fragment size that its hosts agree on.
    pub fn fragment(&self) -> usize {
        let [a, b] = self.hosts.map(|host| match host.module {
            Module::Ours(offer) => offer.fragment(),
            Module::C { .. } => rds_proto::BASE_FRAGMENT,
        });
        a.min(b)
    }

    pub fn agrees_on(&self, feature: Features) -> bool {
        let offers = |host: &Setup| matches!(host.module, Module::Ours(offer) if offer.features().has(feature));
        self.hosts.iter().all(offers)
    }
}
