// SPDX-License-Identifier: GPL-2.0

//! A protocol's claim on its name for `TCP_ULP`.

use super::callbacks::{self, CONTEXT};
use super::Ulp;
use core::marker::PhantomData;
use kernel::error::to_result;
use kernel::prelude::*;
use kernel::sync::atomic::{Acquire, Full};

/// Lets programs put the protocol on their sockets. A module can make one, once.
///
/// Each socket holds the module, so this is dropped when the module is unloaded, or when its `init`
/// fails. Dropped at any other time, it leaks the context.
#[doc(alias = "tcp_register_ulp")]
pub struct Registration<U: Ulp>(PhantomData<U>);

impl<U: Ulp> Registration<U> {
    /// Registers the protocol. It fails with `EEXIST` if its name is taken.
    pub fn new(context: U::Context) -> Result<Self> {
        let context = KBox::into_raw(KBox::new(context, GFP_KERNEL)?);
        let claimed = CONTEXT.cmpxchg(0, context as usize, Full);
        let registered = claimed.map_err(|_| EEXIST).and_then(|_| {
            // SAFETY: This is the only call, by the claim above. The name and the hooks are copied.
            to_result(unsafe {
                sys::ulp_tcp_register(U::NAME.as_char_ptr(), &callbacks::hooks::<U>())
            })
        });
        // SAFETY: `context` is the leaked box, and without a registration nothing looks at it.
        registered.inspect_err(|_| drop(unsafe { KBox::from_raw(context) }))?;
        Ok(Self(PhantomData))
    }
}

impl<U: Ulp> Drop for Registration<U> {
    fn drop(&mut self) {
        // SAFETY: The protocol is registered, and only this value unregisters it.
        if unsafe { sys::ulp_tcp_unregister() } {
            // SAFETY: `CONTEXT` is the box that `new` has leaked. Nothing holds the module, so no
            // socket is being given the protocol, and none can be.
            drop(unsafe { KBox::from_raw(CONTEXT.load(Acquire) as *mut U::Context) });
        }
    }
}
