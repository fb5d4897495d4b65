//! The parts of `infiniband/verbs.h` that the transport uses. Apple's header agrees with rdma-core's on all of them.
//!
//! Structures that the library allocates are declared only up to the last field that is read.
#![allow(non_snake_case, reason = "two underscores stand for the dot before a nested field")]

use std::ffi::{c_int, c_void};
use std::ptr;

pub const PORT_ACTIVE: u32 = 4;
pub const LINK_LAYER_ETHERNET: u8 = 2;
/// Only in Apple's header.
pub const LINK_LAYER_THUNDERBOLT: u8 = 100;
pub const GID_TYPE_ROCE_V1: u32 = 1;
pub const MTU_256: u32 = 1;
pub const MTU_1024: u32 = 3;
pub const MTU_4096: u32 = 5;
pub const ACCESS_LOCAL_WRITE: c_int = 1;
pub const ACCESS_REMOTE_WRITE: c_int = 2;
pub const ACCESS_REMOTE_READ: c_int = 4;
pub const QPT_RC: u32 = 2;
pub const QPT_UC: u32 = 3;
pub const QPS_INIT: u32 = 1;
pub const QPS_RTR: u32 = 2;
pub const QPS_RTS: u32 = 3;
pub const QP_STATE: c_int = 1;
pub const QP_ACCESS_FLAGS: c_int = 1 << 3;
pub const QP_PKEY_INDEX: c_int = 1 << 4;
pub const QP_PORT: c_int = 1 << 5;
pub const QP_AV: c_int = 1 << 7;
pub const QP_PATH_MTU: c_int = 1 << 8;
pub const QP_TIMEOUT: c_int = 1 << 9;
pub const QP_RETRY_CNT: c_int = 1 << 10;
pub const QP_RNR_RETRY: c_int = 1 << 11;
pub const QP_RQ_PSN: c_int = 1 << 12;
pub const QP_MAX_QP_RD_ATOMIC: c_int = 1 << 13;
pub const QP_MIN_RNR_TIMER: c_int = 1 << 15;
pub const QP_SQ_PSN: c_int = 1 << 16;
pub const QP_MAX_DEST_RD_ATOMIC: c_int = 1 << 17;
pub const QP_DEST_QPN: c_int = 1 << 20;
pub const WR_SEND: u32 = 2;
pub const SEND_SIGNALED: u32 = 2;
pub const WC_SUCCESS: u32 = 0;
pub const WC_RETRY_EXC_ERR: u32 = 12;

/// A pointer to something of the library's that is never looked into.
#[repr(transparent)]
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Opaque(pub *mut c_void);

impl Opaque {
    pub fn is_null(self) -> bool {
        self.0.is_null()
    }
}

impl Default for Opaque {
    fn default() -> Self {
        Self(ptr::null_mut())
    }
}

/// Declares structures under the header's field names, and lists their layout for the test.
macro_rules! structures {
    ($($name:ident = $c_name:literal, whole: $whole:literal { $($field:ident: $kind:ty),* $(,)? })*) => {
        $(
            #[repr(C)]
            #[derive(Clone, Copy, Default)]
            pub struct $name { $(pub $field: $kind),* }
        )*

        /// Conditions in C. Fields that start with an underscore stand for several of the header's.
        #[cfg(test)]
        fn layout_claims() -> Vec<String> {
            let mut claims = Vec::new();
            $(
                if $whole {
                    claims.push(format!("sizeof(struct {}) == {}", $c_name, size_of::<$name>()));
                }
                $(if !stringify!($field).starts_with('_') {
                    let member = stringify!($field).replace("__", ".");
                    let offset = std::mem::offset_of!($name, $field);
                    claims.push(format!("offsetof(struct {}, {member}) == {offset}", $c_name));
                    claims.push(format!("sizeof(((struct {} *)0)->{member}) == {}", $c_name, size_of::<$kind>()));
                })*
            )*
            claims
        }
    };
}

structures! {
    Context = "ibv_context", whole: false {
        _before: [usize; 12],
        ops__poll_cq: Option<unsafe extern "C" fn(Opaque, c_int, *mut Completion) -> c_int>,
        ops__req_notify_cq: Option<unsafe extern "C" fn(Opaque, c_int) -> c_int>,
        _between: [usize; 12],
        ops__post_send: Option<unsafe extern "C" fn(*mut Qp, *mut SendRequest, *mut Opaque) -> c_int>,
        ops__post_recv: Option<unsafe extern "C" fn(*mut Qp, *mut ReceiveRequest, *mut Opaque) -> c_int>,
    }
    Channel = "ibv_comp_channel", whole: false { context: Opaque, fd: c_int }
    Mr = "ibv_mr", whole: false { _before: [usize; 4], handle: u32, lkey: u32 }
    Qp = "ibv_qp", whole: false { _before: [usize; 6], handle: u32, qp_num: u32 }
    DeviceAttr = "ibv_device_attr", whole: false {
        _limits: [u64; 28], max_pkeys: u16, local_ca_ack_delay: u8, phys_port_cnt: u8, _growth: [u64; 8],
    }
    PortAttr = "ibv_port_attr", whole: false {
        state: u32, max_mtu: u32, active_mtu: u32, gid_tbl_len: c_int, _counters: [u32; 4], pkey_tbl_len: u16, lid: u16,
        _subnet: [u8; 7], active_width: u8, active_speed: u8, phys_state: u8, link_layer: u8, _growth: [u64; 8],
    }
    GidEntry = "ibv_gid_entry", whole: true {
        gid: [u64; 2], gid_index: u32, port_num: u32, gid_type: u32, ndev_ifindex: u32,
    }
    QpInitAttr = "ibv_qp_init_attr", whole: true {
        qp_context: Opaque, send_cq: Opaque, recv_cq: Opaque, srq: Opaque, cap__max_send_wr: u32, cap__max_recv_wr: u32,
        cap__max_send_sge: u32, cap__max_recv_sge: u32, cap__max_inline_data: u32, qp_type: u32, sq_sig_all: c_int,
    }
    Route = "ibv_global_route", whole: true { dgid: [u64; 2], flow_label: u32, sgid_index: u8, hop_limit: u8 }
    AhAttr = "ibv_ah_attr", whole: true {
        grh: Route, dlid: u16, sl: u8, src_path_bits: u8, static_rate: u8, is_global: u8, port_num: u8,
    }
    QpAttr = "ibv_qp_attr", whole: true {
        qp_state: u32, cur_qp_state: u32, path_mtu: u32, path_mig_state: u32, qkey: u32, rq_psn: u32, sq_psn: u32,
        dest_qp_num: u32, qp_access_flags: c_int, cap: [u32; 5], ah_attr: AhAttr, alt_ah_attr: AhAttr, pkey_index: u16,
        _draining: [u8; 4], max_rd_atomic: u8, max_dest_rd_atomic: u8, min_rnr_timer: u8, port_num: u8, timeout: u8,
        retry_cnt: u8, rnr_retry: u8, _alternate: [u8; 2], rate_limit: u32,
    }
    Sge = "ibv_sge", whole: true { addr: u64, length: u32, lkey: u32 }
    SendRequest = "ibv_send_wr", whole: true {
        wr_id: u64, next: Opaque, sg_list: Opaque, num_sge: c_int, opcode: u32, send_flags: u32, _one_sided: [u64; 11],
    }
    ReceiveRequest = "ibv_recv_wr", whole: true { wr_id: u64, next: Opaque, sg_list: Opaque, num_sge: c_int }
    Completion = "ibv_wc", whole: true {
        wr_id: u64, status: u32, opcode: u32, vendor_err: u32, byte_len: u32, _source: [u32; 6],
    }
}

#[cfg(test)]
mod tests {
    use std::io::Write;
    use std::process::{Command, Stdio};

    use super::*;

    macro_rules! constant_claims {
        ($($name:ident)*) => { [$(format!("IBV_{} == {}", stringify!($name), $name)),*] };
    }

    /// What the C compiler holds against `claims`.
    fn objections(claims: &[String]) -> Option<String> {
        let mut source = String::from("#include <stddef.h>\n#include <infiniband/verbs.h>\n");
        source.extend(claims.iter().map(|claim| format!("_Static_assert({claim}, \"{claim}\");\n")));
        let mut compiler = Command::new("cc");
        compiler.args(["-fsyntax-only", "-xc", "-"]).stdin(Stdio::piped()).stderr(Stdio::piped());
        let mut compiler = compiler.spawn().unwrap();
        compiler.stdin.take().unwrap().write_all(source.as_bytes()).unwrap();
        let output = compiler.wait_with_output().unwrap();
        (!output.status.success()).then(|| String::from_utf8_lossy(&output.stderr).into())
    }

    #[test]
    fn layouts_and_constants_match_the_header() {
        if !std::path::Path::new("/usr/include/infiniband/verbs.h").exists() {
            return eprintln!("skipped: infiniband/verbs.h is not installed");
        }
        let mut claims = layout_claims();
        claims.push(format!("sizeof(struct ibv_device_attr) <= {}", size_of::<DeviceAttr>()));
        claims.push(format!("sizeof(struct ibv_port_attr) <= {}", size_of::<PortAttr>()));
        claims.extend(constant_claims!(
            PORT_ACTIVE LINK_LAYER_ETHERNET GID_TYPE_ROCE_V1 MTU_256 MTU_1024 MTU_4096 ACCESS_LOCAL_WRITE
            ACCESS_REMOTE_WRITE ACCESS_REMOTE_READ QPT_RC QPT_UC QPS_INIT QPS_RTR QPS_RTS QP_STATE QP_ACCESS_FLAGS
            QP_PKEY_INDEX QP_PORT QP_AV QP_PATH_MTU QP_TIMEOUT QP_RETRY_CNT QP_RNR_RETRY QP_RQ_PSN QP_MAX_QP_RD_ATOMIC
            QP_MIN_RNR_TIMER QP_SQ_PSN QP_MAX_DEST_RD_ATOMIC QP_DEST_QPN WR_SEND SEND_SIGNALED WC_SUCCESS
            WC_RETRY_EXC_ERR
        ));
        assert_eq!(objections(&claims), None);
        assert!(objections(&["sizeof(struct ibv_sge) == 1".into()]).is_some());
    }
}
