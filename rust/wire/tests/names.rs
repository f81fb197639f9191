// SPDX-License-Identifier: GPL-2.0

//! The numbering that the counters rely on.

use wire::names::Named;
use wire::rds::{handshake::Refusal, Fault};

wire::named_either! {
    enum Either {
        Fault(Fault),
        Refusal(Refusal),
    }
}

#[test]
fn each_value_of_either_enumeration_has_a_number_of_its_own() {
    let faults = Fault::ALL.iter().map(|&it| (it.into(), it.name()));
    let refusals = Refusal::ALL.iter().map(|&it| (it.into(), it.name()));
    let all: Vec<(Either, &str)> = faults.chain(refusals).collect();
    assert_eq!(all.len(), Either::COUNT);
    for (index, (value, name)) in all.into_iter().enumerate() {
        assert_eq!(value.index(), index);
        assert_eq!(Either::at(index), Some(value));
        assert_eq!(Either::name_at(index), Some(name));
    }
    assert_eq!(Either::at(Either::COUNT), None);
}
