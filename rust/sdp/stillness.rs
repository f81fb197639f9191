// SPDX-License-Identifier: GPL-2.0

//! How long a figure has stayed the same.

#[derive(Default)]
pub(crate) struct Stillness(Option<(u64, i64)>);

impl Stillness {
    /// The time since the first of the calls in a row that had this figure.
    pub(crate) fn measure(&mut self, figure: u64, now: i64) -> i64 {
        self.0.take_if(|(known, _)| *known != figure);
        now - self.0.get_or_insert((figure, now)).1
    }

    /// The same, while it `counts`. Otherwise it is 0, and starts afresh.
    pub(crate) fn measure_if(&mut self, counts: bool, figure: u64, now: i64) -> i64 {
        if counts {
            return self.measure(figure, now);
        }
        self.0 = None;
        0
    }
}
