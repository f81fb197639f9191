// SPDX-License-Identifier: GPL-2.0

//! One owner answers and destroys a CM id.

use rdma_ulp::cm::{Parameters, Request};
use rdma_ulp::QueuePair;

pub fn answer(request: Request, pair: &QueuePair) {
    if request.is_withdrawn() {
        return request.reject(&[]);
    }
    let _ = request.accept(pair, &Parameters::new(&[]));
    #[cfg(misuse)]
    request.reject(&[]); // E0382
}
