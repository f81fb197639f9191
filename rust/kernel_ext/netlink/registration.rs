// SPDX-License-Identifier: GPL-2.0

//! Registers a family, and passes the kernel's calls on to its handlers.
//!
//! Unregistering waits for each `doit` and `start`, but not for an open dump. That goes on using the
//! family, and holds only the module that the family names. So does a dump of its policies.

use super::message::{Buffer, Message};
use super::{Command, Dump, Family, Group, Handler, Policy, Request};
use core::ptr::NonNull;
use kernel::error::{from_result, to_result};
use kernel::prelude::*;
use kernel::types::Opaque;

/// All that the kernel points at. A pointer to it is also one to `family`.
#[repr(C)]
struct Tables<T: 'static> {
    family: Opaque<sys::genl_family>,
    group: sys::genl_multicast_group,
    /// One for each of `commands`, pointing into the buffers of `_policies`.
    operations: KVec<sys::genl_ops>,
    _policies: KVec<KVec<sys::nla_policy>>,
    commands: &'static [Command<T>],
    data: T,
}

/// A name as the kernel keeps it, with its NUL.
fn c_name(name: &CStr) -> Result<[c_char; sys::GENL_NAMSIZ as usize]> {
    let mut array = [0; sys::GENL_NAMSIZ as usize];
    let bytes = name.to_bytes_with_nul();
    let start = array.get_mut(..bytes.len()).ok_or(EINVAL)?;
    start.copy_from_slice(bytes);
    Ok(array)
}

impl<T> Command<T> {
    fn max_attribute(&self) -> u16 {
        let kinds = self.policy.iter().map(|(kind, _)| *kind);
        kinds.max().unwrap_or(0)
    }

    /// The gaps are `NLA_UNSPEC`, which strict validation refuses.
    fn c_policy(&self) -> Result<KVec<sys::nla_policy>> {
        let len = usize::from(self.max_attribute()) + 1;
        let mut table = KVec::from_elem(pin_init::zeroed::<sys::nla_policy>(), len, GFP_KERNEL)?;
        for (kind, policy) in self.policy {
            let entry = table.get_mut(usize::from(*kind)).ok_or(EINVAL)?;
            entry.type_ = match policy {
                Policy::Flag => sys::NLA_FLAG,
                Policy::U8 => sys::NLA_U8,
                Policy::U32 => sys::NLA_U32,
                Policy::U64 => sys::NLA_U64,
                Policy::Ip => sys::NLA_BINARY,
            } as u8;
        }
        Ok(table)
    }
}

impl<T: Send + Sync> Tables<T> {
    fn new(module: &ThisModule, family: &Family<T>, data: T) -> Result<KBox<Self>> {
        let mut operations = KVec::new();
        let mut policies = KVec::new();
        for command in family.commands {
            let policy = command.c_policy()?;
            operations.push(Self::operation(command, &policy), GFP_KERNEL)?;
            policies.push(policy, GFP_KERNEL)?;
        }
        let tables = Self {
            family: Opaque::zeroed(),
            group: sys::genl_multicast_group {
                name: c_name(family.group.map_or(c"", Group::name))?,
                flags: 0,
            },
            operations,
            _policies: policies,
            commands: family.commands,
            data,
        };
        let mut raw = sys::genl_family {
            name: c_name(family.name)?,
            version: family.version.into(),
            module: module.as_ptr(),
            ops: tables.operations.as_ptr(),
            n_ops: tables.operations.len().try_into()?,
            n_mcgrps: family.group.is_some().into(),
            ..pin_init::zeroed()
        };
        raw.set_netnsok(family.netnsok.into());
        // Otherwise a handler that sleeps would hold up every family of the host.
        raw.set_parallel_ops(1);
        let mut tables = KBox::new(tables, GFP_KERNEL)?;
        tables.family = Opaque::new(raw);
        Ok(tables)
    }

    fn operation(command: &Command<T>, policy: &[sys::nla_policy]) -> sys::genl_ops {
        let mut operation = sys::genl_ops {
            cmd: command.number,
            policy: policy.as_ptr(),
            maxattr: command.max_attribute().into(),
            ..pin_init::zeroed()
        };
        if command.needs_admin {
            operation.flags = sys::GENL_UNS_ADMIN_PERM as u8;
        }
        match command.handler {
            Handler::Doit(_) => operation.doit = Some(Self::doit),
            Handler::Dump(_) => {
                operation.start = Some(Self::start);
                operation.dumpit = Some(Self::dumpit);
                operation.done = Some(Self::done);
            }
        }
        operation
    }

    /// # Safety
    ///
    /// During `'a`, the kernel is handling the request `skb` for the family of a `Tables<T>`, in a
    /// system call on the sender's socket, and `info` describes it.
    unsafe fn open<'a>(
        skb: *const sys::sk_buff,
        info: *const sys::genl_info,
    ) -> Result<(&'a T, &'a Command<T>, Request<'a>)> {
        // SAFETY: `info` is valid during `'a` (caller's guarantee).
        let info = unsafe { &*info };
        // SAFETY: The family is the first field of a `Tables<T>`, which outlives its requests.
        let tables = unsafe { &*info.family.cast::<Self>() };
        // SAFETY: The kernel has checked that the request has this header.
        let number = unsafe { (*info.genlhdr).cmd };
        let command = tables.commands.iter().find(|it| it.number == number);
        let command = command.ok_or(EINVAL)?;
        // SAFETY: The kernel refuses a family with two commands of one number, so it has parsed the
        // request by this one's policy. The caller guarantees the rest.
        let request = unsafe { Request::new(skb, info, command.max_attribute()) }?;
        Ok((&tables.data, command, request))
    }

    /// # Safety
    ///
    /// The kernel calls it as the `doit` of a `Tables<T>`.
    unsafe extern "C" fn doit(skb: *mut sys::sk_buff, info: *mut sys::genl_info) -> c_int {
        from_result(|| {
            // SAFETY: `doit` runs in the sender's `sendmsg`.
            let (data, command, request) = unsafe { Self::open(skb, info) }?;
            let Handler::Doit(handler) = command.handler else {
                return Err(EINVAL);
            };
            let header = request.reply_header(command.number, 0);
            let reply = Buffer::with(sys::GFP_KERNEL, &header, |message| {
                handler(data, &request, message)?;
                Ok(!message.is_empty())
            })?;
            // SAFETY: `info` is valid and is only read, and the buffer is given up.
            Ok(reply.map_or(0, |reply| unsafe {
                sys::ulp_genlmsg_reply(reply.into_raw(), info)
            }))
        })
    }

    /// Where a dump's `KBox<Dump<T>>` is, from a `start` that succeeds until `done`.
    ///
    /// # Safety
    ///
    /// `callback` is valid.
    unsafe fn slot(callback: *mut sys::netlink_callback) -> *mut *mut Dump<T> {
        // SAFETY: `callback` is valid. Its `ctx` is the family's to use, and is aligned for `long`.
        unsafe { (&raw mut (*callback).__bindgen_anon_1).cast() }
    }

    /// # Safety
    ///
    /// The kernel calls it as the `start` of a `Tables<T>`.
    unsafe extern "C" fn start(callback: *mut sys::netlink_callback) -> c_int {
        from_result(|| {
            let (data, command, request) =
                // SAFETY: `start` runs in the sender's `sendmsg`, with the request in `callback`.
                unsafe { Self::open((*callback).skb, sys::ulp_genl_info_dump(callback)) }?;
            let Handler::Dump(start) = command.handler else {
                return Err(EINVAL);
            };
            let dump = KBox::new(start(data, &request)?, GFP_KERNEL_ACCOUNT)?;
            // SAFETY: `callback` is valid, and the socket's mutex keeps other calls from it.
            unsafe { Self::slot(callback).write(KBox::into_raw(dump)) };
            Ok(0)
        })
    }

    /// Fills `skb`. The kernel takes `EMSGSIZE` to mean "call again", unless `skb` is empty.
    ///
    /// # Safety
    ///
    /// The kernel calls it as the `dumpit` of a `Tables<T>`.
    unsafe extern "C" fn dumpit(
        skb: *mut sys::sk_buff,
        callback: *mut sys::netlink_callback,
    ) -> c_int {
        from_result(|| {
            let (data, command, request) =
                // SAFETY: `dumpit` runs in the sender's `sendmsg` or `recvmsg`, and the kernel keeps the
                // request and its attributes until `done`.
                unsafe { Self::open((*callback).skb, sys::ulp_genl_info_dump(callback)) }?;
            // SAFETY: `start` has filled the slot, and the socket's mutex keeps other calls from it.
            let Dump(next) = unsafe { &mut **Self::slot(callback) };
            let header = request.reply_header(command.number, sys::NLM_F_MULTI);
            // SAFETY: `skb` is new and linear, and the kernel leaves it alone during this call.
            while unsafe { Message::append(skb, &header, |it| next(data, &request, it)) }? {}
            Ok(0)
        })
    }

    /// # Safety
    ///
    /// The kernel calls it as the `done` of a `Tables<T>`.
    unsafe extern "C" fn done(callback: *mut sys::netlink_callback) -> c_int {
        // SAFETY: `done` is the last call of a dump whose `start` has filled the slot.
        drop(unsafe { KBox::from_raw(*Self::slot(callback)) });
        0
    }
}

/// A registered family, and the `T` that its handlers share. Dropping it sleeps.
///
/// Each open dump holds the module, so this is dropped when the module is unloaded, or when its
/// `init` fails. Dropped at any other time, it leaks what dumps may still use, with the `T`.
///
/// # Invariants
///
/// `tables` is a leaked box whose family is registered. Only `group` can be attached to that.
#[doc(alias = "genl_register_family")]
pub struct Registration<T: 'static> {
    tables: NonNull<Tables<T>>,
    module: &'static ThisModule,
    group: Option<&'static Group>,
}

// SAFETY: Any thread may unregister a family, and `T` may be dropped on any.
unsafe impl<T: Send + Sync> Send for Registration<T> {}
// SAFETY: `&Registration<T>` gives only `&T`.
unsafe impl<T: Sync> Sync for Registration<T> {}

impl<T: Send + Sync> Registration<T> {
    /// Registers `family` for `module`, which has its handlers. They can be called at once. It fails
    /// with `EEXIST` if the name is taken.
    pub fn new(module: &'static ThisModule, family: &Family<T>, data: T) -> Result<Self> {
        let tables = NonNull::from(KBox::leak(Tables::new(module, family, data)?));
        let raw = tables.as_ptr().cast::<sys::genl_family>();
        // SAFETY: Nothing else has `tables` yet. It is leaked, so it and its buffers stay where they
        // are. The handlers may run on any thread, since `T` is `Sync`.
        let registered = to_result(unsafe {
            (*raw).mcgrps = &raw const (*tables.as_ptr()).group;
            sys::genl_register_family(raw)
        });
        // SAFETY: `tables` is the leaked box, and the kernel has not taken it.
        registered.inspect_err(|_| drop(unsafe { KBox::from_raw(tables.as_ptr()) }))?;
        // INVARIANT: `tables` is leaked and registered.
        let registration = Self {
            tables,
            module,
            group: family.group,
        };
        if let Some(group) = family.group {
            // SAFETY: The family has one group, and `drop` detaches it before unregistering.
            unsafe { group.attach(raw) }?;
        }
        Ok(registration)
    }
}

impl<T> core::ops::Deref for Registration<T> {
    type Target = T;

    fn deref(&self) -> &T {
        // SAFETY: Only the drop of `self` frees `tables` (type invariant).
        unsafe { &(*self.tables.as_ptr()).data }
    }
}

impl<T> Drop for Registration<T> {
    fn drop(&mut self) {
        let raw = self.tables.as_ptr().cast::<sys::genl_family>();
        if let Some(group) = self.group {
            group.detach(raw);
        }
        // SAFETY: The family is registered (type invariant), and no group uses it now.
        unsafe { sys::genl_unregister_family(raw) };
        // SAFETY: The module is null, or is the one whose code is running.
        if unsafe { sys::ulp_module_await_unheld(self.module.as_ptr()) } {
            // SAFETY: No request can start, and nothing holds the module, so no dump is open.
            drop(unsafe { KBox::from_raw(self.tables.as_ptr()) });
        }
    }
}
