//! One queue pair with its completion queue and its slots: all the calls into the library that a link makes.

use std::ffi::c_int;
use std::os::fd::RawFd;
use std::sync::Arc;
use std::{io, ptr, slice};

use serde::{Deserialize, Serialize};

use super::abi::{self, AhAttr, Channel, Completion, Context, Opaque, Qp, QpAttr, QpInitAttr};
use super::abi::{ReceiveRequest, Route, SendRequest, Sge};
use super::budget::Permit;
use super::device::{Device, Region};
use super::library::{created, succeeded};
use super::obstacle::Obstacle;
use super::ports::Address;
use super::rules::{self, Access, FRAME_BYTES, LEAST_REGION_BYTES, Mode, REGION_BYTES, Work};
use super::survey::RdmaLinkLayer;

/// RC sends again after 4.096 µs × 2^16, about a quarter of a second, up to seven times.
const ACK_TIMEOUT: u8 = 16;
const RETRIES: u8 = 7;

/// What the other end must know of a queue pair.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(super) struct Card {
    number: u32,
    /// Random. It gives the first packet's number, and tells this link's messages from stray ones.
    pub nonce: u32,
    pub slots: usize,
}

impl Card {
    fn first_packet(self) -> u32 {
        self.nonce & 0xff_ffff
    }
}

#[derive(Clone, Copy)]
pub(super) enum Event {
    Sent,
    Received { slot: usize, bytes: usize },
}

/// The region holds the receive slots and then the send slots. A request's id is its slot's place in the region.
pub(super) struct Queue {
    pub mode: Mode,
    pub card: Card,
    context: Context,
    pair: *mut Qp,
    completions: Opaque,
    channel: *mut Channel,
    is_ready_to_send: bool,
    sends_queued: usize,
    receives_queued: usize,
    sends_posted: usize,
    region: Region,
    _permit: Option<Permit>,
}

// SAFETY: the library's objects belong to no thread, and only the owner of this value uses them.
unsafe impl Send for Queue {}

fn register(device: &Arc<Device>) -> io::Result<(Region, usize)> {
    let mut bytes = REGION_BYTES;
    loop {
        match Region::new(device, bytes) {
            Err(_) if bytes > LEAST_REGION_BYTES => bytes /= 2,
            outcome => return Ok((outcome?, bytes)),
        }
    }
}

impl Queue {
    pub fn new(device: &Arc<Device>, mode: Mode, nonce: u32) -> Result<Self, Obstacle> {
        let name = &device.name;
        let permit = || Permit::take(name).ok_or_else(|| Obstacle::OverBudget { device: name.clone() });
        let _permit = (!mode.is_reliable()).then(permit).transpose()?;
        let domain = device.domain().map_err(|error| Obstacle::not_made(name, "protection domains", mode, &error))?;
        let (region, bytes) = register(device).map_err(|error| Obstacle::not_registered(name, mode, &error))?;
        let mut queue = Self {
            mode,
            card: Card { number: 0, nonce, slots: mode.slots(bytes) },
            // SAFETY: the context is open, and its table of functions never changes.
            context: unsafe { *device.context },
            pair: ptr::null_mut(),
            completions: Opaque::default(),
            channel: ptr::null_mut(),
            is_ready_to_send: false,
            sends_queued: 0,
            receives_queued: 0,
            sends_posted: 0,
            region,
            _permit,
        };
        queue.create(domain).map_err(|error| Obstacle::not_made(name, "queue pairs", mode, &error))?;
        Ok(queue)
    }

    fn create(&mut self, domain: Opaque) -> io::Result<()> {
        let Device { library, context, .. } = *self.region.device;
        // Apple counts a queue's depth in frames.
        let depth = self.card.slots * if self.mode.is_reliable() { 1 } else { self.mode.slot_bytes() / FRAME_BYTES };
        // Apple's driver is not known to deliver events.
        if let Some(events) = library.events.as_ref().filter(|_| self.mode.is_reliable()) {
            // SAFETY: the context is open, and the descriptor is that of the new channel.
            unsafe {
                self.channel = created((events.ibv_create_comp_channel)(context))?;
                succeeded(libc::fcntl((*self.channel).fd, libc::F_SETFL, libc::O_NONBLOCK))?;
            }
        }
        // SAFETY: the context is open, and the channel is null or one of its own.
        self.completions = Opaque(created(unsafe {
            (library.verbs.ibv_create_cq)(context, 2 * depth as c_int, Opaque::default(), self.channel, 0)
        })?);
        let mut attributes = QpInitAttr {
            send_cq: self.completions,
            recv_cq: self.completions,
            cap__max_send_wr: depth as u32,
            cap__max_recv_wr: depth as u32,
            cap__max_send_sge: 1,
            cap__max_recv_sge: 1,
            qp_type: if self.mode.is_reliable() { abi::QPT_RC } else { abi::QPT_UC },
            ..QpInitAttr::default()
        };
        // SAFETY: the domain and the completion queue are valid, and the pair is read only if it was made.
        unsafe {
            self.pair = created((library.verbs.ibv_create_qp)(domain, &mut attributes))?;
            self.card.number = (*self.pair).qp_num;
        }
        Ok(())
    }

    /// Makes the pair ready to send to `theirs`, and posts all receives.
    pub fn connect(&mut self, near: &Address, far: &Address, theirs: Card) -> io::Result<()> {
        let is_global = near.link_layer != RdmaLinkLayer::InfiniBand || far.lid == 0;
        let hop_limit = if near.link_layer == RdmaLinkLayer::Thunderbolt { 1 } else { 64 };
        let dgid = bytemuck::cast(far.gid_bytes());
        let grh = Route { dgid, flow_label: 0, sgid_index: near.gid_index, hop_limit };
        let mtu = Some(near.mtu.min(far.mtu)).filter(|mtu| (abi::MTU_256..=abi::MTU_4096).contains(mtu));
        let mut attributes = QpAttr {
            port_num: near.port,
            qp_access_flags: Access::under(rules::are_apples()).queue_pair,
            path_mtu: mtu.unwrap_or(abi::MTU_1024),
            dest_qp_num: theirs.number,
            rq_psn: theirs.first_packet(),
            sq_psn: self.card.first_packet(),
            ah_attr: AhAttr {
                grh,
                dlid: far.lid,
                is_global: is_global.into(),
                port_num: near.port,
                ..AhAttr::default()
            },
            ..QpAttr::default()
        };
        let mut masks = [
            abi::QP_PKEY_INDEX | abi::QP_PORT | abi::QP_ACCESS_FLAGS,
            abi::QP_AV | abi::QP_PATH_MTU | abi::QP_DEST_QPN | abi::QP_RQ_PSN,
            abi::QP_SQ_PSN,
        ];
        if self.mode.is_reliable() {
            masks[1] |= abi::QP_MAX_DEST_RD_ATOMIC | abi::QP_MIN_RNR_TIMER;
            masks[2] |= abi::QP_TIMEOUT | abi::QP_RETRY_CNT | abi::QP_RNR_RETRY | abi::QP_MAX_QP_RD_ATOMIC;
            (attributes.timeout, attributes.retry_cnt, attributes.rnr_retry) = (ACK_TIMEOUT, RETRIES, RETRIES);
            (attributes.max_rd_atomic, attributes.max_dest_rd_atomic, attributes.min_rnr_timer) = (1, 1, 12);
        }
        for (qp_state, mask) in [abi::QPS_INIT, abi::QPS_RTR, abi::QPS_RTS].into_iter().zip(masks) {
            let modify = self.region.device.library.verbs.ibv_modify_qp;
            // SAFETY: the pair is valid, and the attributes outlive the call.
            succeeded(unsafe { modify(self.pair, &mut QpAttr { qp_state, ..attributes }, abi::QP_STATE | mask) })?;
        }
        self.is_ready_to_send = true;
        (0..self.card.slots).try_for_each(|slot| self.receive(slot))
    }

    fn address(&self, slot: usize) -> *mut u8 {
        assert!(slot < 2 * self.card.slots);
        self.region.start().wrapping_add(slot * self.mode.slot_bytes())
    }

    fn entry(&self, slot: usize, bytes: usize, queued: usize) -> io::Result<Sge> {
        let (address, slot_bytes) = (self.address(slot).expose_provenance(), self.mode.slot_bytes());
        if !self.mode.is_reliable() {
            Work { address, bytes, slot_bytes, queued, is_ready_to_send: self.is_ready_to_send }.check()?;
        }
        Ok(Sge { addr: address as u64, length: bytes as u32, lkey: self.region.key })
    }

    /// Hands a receive slot to the device.
    pub fn receive(&mut self, slot: usize) -> io::Result<()> {
        let post = self.context.ops__post_recv.ok_or(io::ErrorKind::Unsupported)?;
        let mut entry = self.entry(slot, self.mode.slot_bytes(), self.receives_queued + 1)?;
        let sg_list = Opaque((&raw mut entry).cast());
        let mut request = ReceiveRequest { wr_id: slot as u64, sg_list, num_sge: 1, ..ReceiveRequest::default() };
        // SAFETY: the request and its entry outlive the call, and the slot outlives the pair.
        succeeded(unsafe { post(self.pair, &mut request, &mut Opaque::default()) })?;
        self.receives_queued += 1;
        Ok(())
    }

    /// A slot that [`Event::Received`] has named and that has not been handed back.
    pub fn received(&self, slot: usize) -> &[u8] {
        // SAFETY: the slot lies in the region, and the device is done with it. Handing it back takes `&mut self`.
        unsafe { slice::from_raw_parts(self.address(slot), self.mode.slot_bytes()) }
    }

    pub fn free_send_slots(&self) -> usize {
        self.card.slots - self.sends_queued
    }

    /// Sends the first `bytes` of a free slot that `fill` writes. On UC the whole slot travels.
    pub fn send(&mut self, bytes: usize, fill: impl FnOnce(&mut [u8])) -> io::Result<()> {
        assert!(self.free_send_slots() > 0 && bytes <= self.mode.slot_bytes());
        let post = self.context.ops__post_send.ok_or(io::ErrorKind::Unsupported)?;
        let slot = self.card.slots + self.sends_posted % self.card.slots;
        // SAFETY: the bytes lie in the slot. Sends complete in order, so the device is done with it.
        fill(unsafe { slice::from_raw_parts_mut(self.address(slot), bytes) });
        let bytes = if self.mode.is_reliable() { bytes } else { self.mode.slot_bytes() };
        let mut entry = self.entry(slot, bytes, self.sends_queued + 1)?;
        let mut request = SendRequest {
            wr_id: slot as u64,
            sg_list: Opaque((&raw mut entry).cast()),
            num_sge: 1,
            opcode: abi::WR_SEND,
            send_flags: abi::SEND_SIGNALED,
            ..SendRequest::default()
        };
        // SAFETY: the request and its entry outlive the call, and the slot outlives the pair.
        succeeded(unsafe { post(self.pair, &mut request, &mut Opaque::default()) })?;
        (self.sends_posted, self.sends_queued) = (self.sends_posted + 1, self.sends_queued + 1);
        Ok(())
    }

    /// Fills the start of `completions`, each of which must then go to [`settle`](Self::settle).
    pub fn poll<'c>(&mut self, completions: &'c mut [Completion]) -> io::Result<&'c [Completion]> {
        let poll = self.context.ops__poll_cq.ok_or(io::ErrorKind::Unsupported)?;
        // SAFETY: the completion queue is valid, and the pointer and the count describe the slice.
        let count = unsafe { poll(self.completions, completions.len() as c_int, completions.as_mut_ptr()) };
        completions.get(..count as usize).ok_or_else(|| io::Error::other("the RDMA device cannot be polled"))
    }

    pub fn settle(&mut self, completion: &Completion) -> io::Result<Event> {
        let slot = completion.wr_id as usize;
        match completion.status {
            abi::WC_SUCCESS if slot < self.card.slots => {
                self.receives_queued -= 1;
                Ok(Event::Received { slot, bytes: completion.byte_len as usize })
            }
            abi::WC_SUCCESS => {
                self.sends_queued -= 1;
                Ok(Event::Sent)
            }
            abi::WC_RETRY_EXC_ERR => Err(io::Error::new(io::ErrorKind::TimedOut, "RDMA messages go unanswered")),
            status => Err(io::Error::other(format!("an RDMA message ended with status {status}"))),
        }
    }

    /// A descriptor that becomes readable with the next completion, if the device has such a thing.
    pub fn arm(&mut self) -> io::Result<Option<RawFd>> {
        let events = self.region.device.library.events.as_ref().filter(|_| !self.channel.is_null());
        let Some((events, notify)) = events.zip(self.context.ops__req_notify_cq) else { return Ok(None) };
        let (mut queue, mut context) = (Opaque::default(), Opaque::default());
        // SAFETY: the channel and its one completion queue are valid, and the channel does not block.
        unsafe {
            while (events.ibv_get_cq_event)(self.channel, &mut queue, &mut context) == 0 {
                (events.ibv_ack_cq_events)(queue, 1);
            }
            succeeded(notify(self.completions, 0))?;
            Ok(Some((*self.channel).fd))
        }
    }
}

impl Drop for Queue {
    fn drop(&mut self) {
        let library = self.region.device.library;
        if self.region.device.is_inherited() {
            return;
        }
        // The pair is neither reset nor put into the error state first, which Apple's driver takes badly.
        // SAFETY: each object is valid unless it is null, goes before those that it uses, and has no events pending.
        unsafe {
            if !self.pair.is_null() {
                (library.verbs.ibv_destroy_qp)(self.pair);
            }
            if !self.completions.is_null() {
                (library.verbs.ibv_destroy_cq)(self.completions);
            }
            if let Some(events) = library.events.as_ref().filter(|_| !self.channel.is_null()) {
                (events.ibv_destroy_comp_channel)(self.channel);
            }
        }
    }
}
