// SPDX-License-Identifier: GPL-2.0

//! The handle that creates a QP and its two queues, runs their pollers, and closes them.

use crate::device::Device;
use crate::mr::RemoteAddr;
use crate::qp::{Config, QpInner, SharedQp, MAX_INLINE_DATA};
use crate::qp_status::{QpEvent, QpStatus};
use crate::recv::RecvQueue;
use crate::send::{SendCompletion, SendQueue};
use crate::testing::Step;
use crate::workarounds::probe_mr::ProbeMr;
use kernel::prelude::*;
use kernel::sync::Arc;
use kernel::time::Msecs;
use kernel::warn_on;
use kernel_ext::drop_queue::Deferred;
use kernel_ext::job::{Context, Job};
use kernel_ext::memory::Memory;
use kernel_ext::new_job;
use kernel_ext::owner::Ref;
use portable::poll::Next;

/// What the two pollers of a QP call, in the [context](Config::context) of its [`Config`].
///
/// The two may run at once, but neither runs twice at once. Each is called again and again for as
/// long as it returns [`Next::Again`].
#[doc(alias = "ib_comp_handler")]
pub trait Poll: Clone + Send + Sync + 'static {
    /// Calls [`SendQueue::poll`] once, and usually returns the result's [`next`](crate::Polled::next).
    fn poll_send(&self) -> Next;

    /// Calls [`RecvQueue::poll`] once, and usually returns the result's [`next`](crate::Polled::next).
    fn poll_recv(&self) -> Next;

    /// Notes that either poller has begun a run.
    fn woken(&self) {}

    /// Takes an asynchronous event of the QP. The send poller calls it.
    fn event(&self, _event: QpEvent) {}
}

struct Pollers {
    send: Job,
    recv: Job,
}

impl Pollers {
    /// This is apart from the generic [`QueuePair::new`], because each module that instantiated that
    /// would get lock classes of its own.
    fn new(context: Context) -> Result<Self> {
        Ok(Self {
            send: new_job!(context, c"rdma_ulp::send_poller")?,
            recv: new_job!(context, c"rdma_ulp::recv_poller")?,
        })
    }
}

/// The job that calls [`QpInner::kick_rx`], for a QP that has a probe MR.
fn new_kick_job(qp: &SharedQp) -> Result<Option<Job>> {
    if qp.probe_mr().is_none() {
        return Ok(None);
    }
    let qp = qp.clone();
    let mut job = new_job!(Context::Background, c"rdma_ulp::kick_rx")?;
    job.start(move |again| qp.kick_rx(again))?;
    Ok(Some(job))
}

struct Inner {
    pollers: Pollers,
    kick_job: Option<Job>,
    qp: SharedQp,
}

/// A reliable connected QP: the handle that starts, connects and closes it.
///
/// [`Endpoint::queue_pair`](crate::cm::Endpoint::queue_pair) makes one, together with its
/// [`SendQueue`] and its [`RecvQueue`]. Each queue has a CQ of its own, and a poller.
///
/// The three may be dropped in any order. Dropping this one stops the pollers, and the QP is
/// destroyed when all are gone. Use [`QueuePair::close`] to get unfinished WRs back.
#[doc(alias = "ib_qp", alias = "QP")]
pub struct QueuePair(Deferred<Inner>);

impl QueuePair {
    /// Makes a QP on a `port` of `device`, and its two queues. It sleeps.
    pub(crate) fn new<M: Memory, T: Send + 'static>(
        device: &Device,
        port: u32,
        config: &Config,
    ) -> Result<(Self, SendQueue<M, T>, RecvQueue)> {
        let mut cap = config.cap(device.attr(), ProbeMr::extra_wrs(device))?;
        cap.max_inline_data = MAX_INLINE_DATA;
        let pollers = Pollers::new(config.context)?;
        let qp = QpInner::new(
            device,
            port,
            &mut cap,
            pollers.send.trigger(),
            pollers.recv.trigger(),
        )?;
        let qp = Arc::new(Deferred::new(qp, device.drop_queue())?, GFP_KERNEL)?;
        let send = SendQueue::new(&qp, &cap, config)?;
        let recv = RecvQueue::new(&qp, &cap)?;
        let inner = Inner {
            pollers,
            kick_job: new_kick_job(&qp)?,
            qp,
        };
        Ok((Self(Deferred::new(inner, device.drop_queue())?), send, recv))
    }

    /// The QP's device.
    pub fn device(&self) -> &Device {
        self.0.qp.device()
    }

    /// The QP's number on that device.
    #[doc(alias = "qp_num", alias = "QPN")]
    pub fn number(&self) -> u32 {
        self.0.qp.qp_num()
    }

    pub(crate) fn ack_timeout(&self) -> Msecs {
        self.0.qp.ack_timeout()
    }

    pub(crate) fn status(&self) -> &Arc<QpStatus> {
        self.0.qp.status()
    }

    /// Starts the pollers. Each runs once at first, so no earlier WC is missed. It sleeps.
    pub fn start(&mut self, poll: impl Poll) -> Result {
        Step::Connect.check()?;
        let qp = self.0.qp.clone();
        let send = poll.clone();
        self.0.pollers.send.start(move |_| {
            send.woken();
            qp.status().take_events(|event| send.event(event));
            qp.send_cq().run_poller(|| send.poll_send());
        })?;
        let qp = self.0.qp.clone();
        self.0.pollers.recv.start(move |_| {
            poll.woken();
            qp.recv_cq().run_poller(|| poll.poll_recv());
        })
    }

    pub(crate) fn probe_mr(&self) -> Option<&ProbeMr> {
        self.0.qp.probe_mr().map(|probe_mr| &**probe_mr)
    }

    /// Puts the probe MR of a QP that has just been connected to use, if the `peer` has one too.
    pub(crate) fn connect_probe_mr(&self, peer: Option<RemoteAddr>, is_active: bool) -> Result {
        let (Some(probe_mr), Some(peer)) = (self.probe_mr(), peer) else {
            return Ok(());
        };
        Step::Connect.check()?;
        if is_active {
            self.0.qp.status().hold_probes();
        }
        let kick_job = self.0.kick_job.as_ref().filter(|_| is_active);
        probe_mr.connect(peer, kick_job.map(|job| &**job.trigger()))
    }

    pub(crate) fn hold_qp_num(&self) -> Ref<()> {
        self.0.qp.hold_qp_num()
    }

    pub(crate) fn modify(&self, attr: &mut sys::ib_qp_attr, mask: c_int) -> Result {
        self.0.qp.modify(attr, mask)
    }

    /// Moves the QP to the error state, and stops the pollers. The queues can still be polled by
    /// hand, for the WRs that had completed by then. Their WCs may come some milliseconds later, and
    /// bnxt_re and ionic report them as flushed. It sleeps.
    #[doc(alias = "IB_QPS_ERR")]
    pub fn stop(&mut self) {
        // SAFETY: `ib_qp_attr` has only integers and pointers, for which zero is valid.
        let mut attr: sys::ib_qp_attr = unsafe { core::mem::zeroed() };
        attr.qp_state = sys::IB_QPS_ERR;
        // If the device refuses, destroying the QP stops it just as well.
        let _ = self.modify(&mut attr, sys::IB_QP_STATE as c_int);
        self.stop_pollers();
    }

    /// It sleeps.
    pub(crate) fn stop_pollers(&mut self) {
        self.0.kick_job = None;
        self.0.pollers.send.stop();
        self.0.pollers.recv.stop();
    }

    /// Destroys the QP, and then gives back every WR that `send` still holds, in order. It sleeps.
    ///
    /// On iWARP it waits for the QP's [`Endpoint`](crate::cm::Endpoint) to let go, so close that
    /// first. Passing the queues of another QP is a bug: that warns, and merely drops all three.
    #[doc(alias = "ib_destroy_qp", alias = "ib_drain_qp")]
    pub fn close<M: Memory, T: Send + 'static>(
        mut self,
        mut send: SendQueue<M, T>,
        recv: RecvQueue,
        mut give_back: impl FnMut(SendCompletion<M, T>),
    ) {
        self.stop();
        let qp = self.0.into_inner().qp;
        if warn_on!(!send.belongs_to(&qp) || !recv.belongs_to(&qp)) {
            return;
        }
        while send.poll(&mut give_back).next() == Next::Again {}
        drop(recv);
        let unfinished = send.into_unfinished();
        let Some(mut qp) = Arc::into_unique_or_drop(qp) else {
            // Only the three handles and the jobs held the QP, and all are gone. Whoever else does
            // keeps it alive, so the WRs' memory must leak.
            warn_on!(true);
            return;
        };
        // SAFETY: `qp` is only dropped after this.
        unsafe { qp.release_buffers() };
        // SAFETY: `release_buffers` has made the device let go of every buffer.
        unsafe { unfinished.give_back_all(give_back) };
    }
}

#[cfg(CONFIG_RDMA_ULP_KUNIT_TEST)]
#[kunit_tests(rdma_queue_pair)]
mod tests {
    use super::*;
    use crate::client::Client;
    use crate::mr::fast_reg::FastRegMr;
    use crate::mr::Access;
    use crate::qp_status::QpError;
    use crate::recv_buffer::RecvBuffer;
    use crate::send::HEAD_CAPACITY;
    use crate::send::{Body, SendFlags};
    use crate::wc::WcStatus;
    use kernel_ext::bytes::Bytes;
    use kernel_ext::memory::Cursor;

    type Queues = (QueuePair, SendQueue<Bytes, u32>, RecvQueue);

    /// The QP is never connected, so no test may get as far as posting.
    fn queues(client: &Client, max_recv_wr: usize) -> Result<Queues> {
        let config = Config {
            max_recv_wr,
            ..Config::default()
        };
        QueuePair::new(&client.any_device()?, 1, &config)
    }

    /// Closes the QP, and returns the tag and the status of each WR, and whether it had memory.
    fn close((qp, send, recv): Queues) -> Result<KVec<(Option<u32>, WcStatus, bool)>> {
        let mut wrs = KVec::with_capacity(send.capacity(), GFP_KERNEL)?;
        qp.close(send, recv, |wr| {
            let _ = wrs.push_within_capacity((wr.tag, wr.status, wr.memory.is_some()));
        });
        Ok(wrs)
    }

    #[test]
    fn a_wr_that_cannot_be_built_fails_the_queue_and_comes_back_with_the_blame() -> Result {
        let client = Client::new(c"kunit")?;
        let (qp, mut send, recv) = queues(&client, 1)?;
        let flags = SendFlags::default();
        send.room()
            .ok_or(EAGAIN)?
            .send(b"good", None, flags, Some(1));
        let body = Body {
            memory: Bytes::default(),
            start: Cursor::default(),
            len: 1,
        };
        send.room()
            .ok_or(EAGAIN)?
            .send(b"short body", Some(body), flags, Some(2));
        assert!(!send.has_room());
        assert_eq!(send.post(), Err(WcStatus::Unmappable));
        assert_eq!(
            qp.status().error(),
            Some(QpError::Staging(WcStatus::Unmappable))
        );
        let wrs = close((qp, send, recv))?;
        assert_eq!(
            wrs,
            [
                (Some(1), WcStatus::WrFlushErr, false),
                (Some(2), WcStatus::Unmappable, true)
            ]
        );
        Ok(())
    }

    #[test]
    fn a_head_must_have_1_to_128_bytes() -> Result {
        let client = Client::new(c"kunit")?;
        for (len, fits) in [
            (0, false),
            (1, true),
            (HEAD_CAPACITY, true),
            (HEAD_CAPACITY + 1, false),
        ] {
            let (_qp, mut send, _recv) = queues(&client, 1)?;
            send.room()
                .ok_or(EAGAIN)?
                .send_with(len, SendFlags::default(), None, |_| {});
            assert_eq!(send.has_room(), fits);
        }
        Ok(())
    }

    #[test]
    fn on_rxe_a_reg_mr_behind_another_wr_gets_a_local_inv() -> Result {
        let client = Client::new(c"kunit")?;
        let (qp, mut send, _recv) = queues(&client, 1)?;
        assert!(qp
            .device()
            .has_quirk(crate::quirks::Quirk::RetryRepeatsRegMr));
        for held in [1, 3] {
            let mut memory = Bytes::default();
            memory.append(b"lent", GFP_KERNEL)?;
            let mut mr = FastRegMr::new(qp.device(), 1)?;
            mr.map(memory, 4, Access::Read)?;
            send.room().ok_or(EAGAIN)?.reg_mr(mr, 0);
            assert_eq!(send.held(), held);
        }
        Ok(())
    }

    #[test]
    fn a_receive_queue_refuses_a_foreign_buffer_and_one_too_many() -> Result {
        let other_client = Client::new(c"kunit")?;
        let client = Client::new(c"kunit")?;
        let (qp, _send, mut recv) = queues(&client, 1)?;
        let buffer = |device: &Device| RecvBuffer::new(device, 16, 0, GFP_KERNEL);
        assert_eq!(recv.push(buffer(&other_client.any_device()?)?), Err(EINVAL));
        assert_eq!(recv.held(), 0);
        recv.push(buffer(qp.device())?)?;
        assert_eq!(recv.push(buffer(qp.device())?), Err(ENOSPC));
        Ok(())
    }
}
