// SPDX-License-Identifier: GPL-2.0

//! A socket family that does the worst that safe code can. The kernel must survive it.

#![forbid(unsafe_code)]

use core::net::SocketAddr;
use kernel::iov::{IovIterDest, IovIterSource};
use kernel::prelude::*;
use kernel::sync::Arc;
use kernel::time::{delay::fsleep, Delta};
use kernel_ext::{lock::BhLock, new_bh_lock};
use socket::{Flags, OptionValue, Query, Received, Registration, Shut, Socket, Stream};

module! {
    type: Module,
    name: "rogue_stream",
    description: "Misuses the safe socket layer",
    license: "GPL",
}

kernel_ext::sysfs_param! {
    Module, "rogue_stream",
    static FAILS: bool = ("fails", 0, "Fail init, a second after registering");
}

const EXCESSIVE_COUNT: usize = 1 << 20;

/// The registration, where a socket can drop it.
type SharedRegistration = Arc<BhLock<Option<KBox<dyn Send>>>>;

struct Module(SharedRegistration);

fn clear(registration: &SharedRegistration) {
    let registration = registration.lock().take();
    drop(registration);
}

impl kernel::Module for Module {
    fn init(module: &'static ThisModule) -> Result<Self> {
        let registration: SharedRegistration =
            Arc::pin_init(new_bh_lock!(None, c"rogue"), GFP_KERNEL)?;
        let family = Registration::<Rogue>::new(module, registration.clone())?;
        if FAILS.get() {
            fsleep(Delta::from_secs(1));
            return Err(ENOMEM);
        }
        let family: KBox<dyn Send> = KBox::new(family, GFP_KERNEL)?;
        *registration.lock() = Some(family);
        Ok(Self(registration))
    }
}

impl Drop for Module {
    fn drop(&mut self) {
        clear(&self.0);
    }
}

struct Rogue(SharedRegistration);

impl Stream for Rogue {
    const FAMILY: u16 = 27;
    const NAME: &'static CStr = c"ROGUE";
    type Context = SharedRegistration;

    fn create(registration: &SharedRegistration, _: &Socket, _: i32) -> Result<Self> {
        Ok(Self(registration.clone()))
    }

    fn send(&self, _: &Socket, _: &mut IovIterSource<'_>, flags: Flags) -> Result<usize> {
        if flags.urgent() {
            Err(EIOCBQUEUED)
        } else {
            Ok(EXCESSIVE_COUNT)
        }
    }

    fn receive(&self, _: &Socket, _: &mut IovIterDest<'_>, _: Flags) -> Result<Received> {
        Ok(Received::Bytes(EXCESSIVE_COUNT))
    }

    fn listen(&self, _: &Socket, _: usize) -> Result {
        clear(&self.0);
        Ok(())
    }

    fn attach(&self, _: &Socket) {}

    fn release(self, _: Option<&Socket>) {}

    fn bind(&self, _: &Socket, _: SocketAddr) -> Result {
        Err(EINVAL)
    }

    fn connect(&self, _: &Socket, _: SocketAddr, _: bool) -> Result {
        Err(EINVAL)
    }

    fn take_connection(&self) -> Result<Option<Self>> {
        Err(EINVAL)
    }

    fn local_address(&self) -> SocketAddr {
        ([0; 4], 0).into()
    }

    fn peer_address(&self, _: bool) -> Result<SocketAddr> {
        Err(EINVAL)
    }

    fn poll(&self) -> u32 {
        0
    }

    fn query(&self, _: &Socket, _: Query) -> Result<usize> {
        Err(EINVAL)
    }

    fn shutdown(&self, _: &Socket, _: Shut) -> Result {
        Err(EINVAL)
    }

    fn options_changed(&self, _: &Socket) {}

    fn set_option(&self, _: &Socket, _: u32, _: u32, _: &OptionValue) -> Result {
        Err(EINVAL)
    }

    fn get_option(&self, _: u32, _: u32, _: impl FnOnce(&[u8]) -> Result) -> Result {
        Err(EINVAL)
    }
}
