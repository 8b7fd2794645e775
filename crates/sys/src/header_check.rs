//! Has the C compiler compare our declarations with rdma-core's oldest and newest headers.

use std::fmt::Write as _;
use std::path::Path;
use std::process::Command;

use super::{cm, constants, device, extended, queue};

const HEADERS: &[&str] = &["infiniband/verbs.h", "rdma/rdma_cma.h"];
const LAYOUTS: &[&[Layout]] = &[cm::LAYOUTS, device::LAYOUTS, extended::LAYOUTS, queue::LAYOUTS];
const CONSTANTS: &[&[(&str, i128)]] = &[cm::CONSTANTS, constants::CONSTANTS, extended::CONSTANTS];

/// Types, fields and constants that release 44 lacks. A struct with such a field was smaller then.
const ADDED_SINCE_44: &[&str] = &[
    "struct ibv_mr_init_attr",
    "IBV_REG_MR_MASK_IOVA",
    "IBV_REG_MR_MASK_ADDR",
    "IBV_REG_MR_MASK_BUF",
    "active_speed_ex",
    "free_buf",
    "alloc_buf",
    "dm_export_dmabuf_fd",
    "reg_mr_ex",
    "dealloc_dmah",
    "alloc_dmah",
    "IBV_ACCESS_FLUSH_GLOBAL",
    "IBV_ACCESS_FLUSH_PERSISTENT",
    "IBV_EVENT_DEVICE_SPEED_CHANGE",
    "IBV_PARENT_DOMAIN_INIT_ATTR_ALLOW_CC_UNPROTECTED_ALLOC",
    "IBV_WR_FLUSH",
    "wr_flush",
    "IBV_QP_EX_WITH_FLUSH",
    "IBV_ODP_SUPPORT_FLUSH",
    "IBV_ODP_SUPPORT_ATOMIC_WRITE",
    "arg",
    "RAI_SA",
    "RDMA_CM_EVENT_ADDRINFO_RESOLVED",
    "RDMA_CM_EVENT_ADDRINFO_ERROR",
    "RDMA_CM_EVENT_USER",
    "IBV_QUERY_QP_DATA_IN_ORDER_RETURN_CAPS",
    "IBV_QUERY_QP_DATA_IN_ORDER_DEVICE_ONLY",
    "IBV_QUERY_QP_DATA_IN_ORDER_WHOLE_MSG",
    "IBV_QUERY_QP_DATA_IN_ORDER_ALIGNED_128_BYTES",
];

/// This one grows at its front, so only distances from its end stay the same.
const GROWS_AT_FRONT: &str = "struct verbs_context";

pub struct Layout {
    pub c_type: &'static str,
    pub size: usize,
    pub align: usize,
    pub fields: &'static [Field],
}

pub struct Field {
    pub name: &'static str,
    pub offset: usize,
    pub size: usize,
}

/// Pairs of a C expression and the value that we believe it has.
fn claims(absent: &[&str]) -> Vec<(String, i128)> {
    let mut claims = Vec::new();
    let layouts = LAYOUTS.iter().copied().flatten().filter(|it| !absent.contains(&it.c_type));
    for &Layout { c_type, size, align, fields } in layouts {
        let mut claim = |expression, value: usize| claims.push((expression, value as i128));
        claim(format!("_Alignof({c_type})"), align);
        if !fields.iter().any(|field| absent.contains(&field.name)) {
            claim(format!("sizeof({c_type})"), size);
        }
        for field in fields.iter().filter(|field| !absent.contains(&field.name)) {
            let name = field.name.trim_start_matches("r#");
            claim(format!("sizeof((({c_type} *)0)->{name})"), field.size);
            if c_type == GROWS_AT_FRONT {
                claim(
                    format!("sizeof({c_type}) - offsetof({c_type}, {name})"),
                    size - field.offset,
                );
            } else {
                claim(format!("offsetof({c_type}, {name})"), field.offset);
            }
        }
    }
    let constants = CONSTANTS.iter().copied().flatten().filter(|(name, _)| !absent.contains(name));
    claims.extend(constants.map(|&(name, value)| (name.to_owned(), value)));
    claims
}

/// Returns the compiler's complaints about the claims that are false.
fn check(include: &Path, claims: &[(String, i128)]) -> Result<(), String> {
    let mut source = String::new();
    for header in HEADERS {
        assert!(include.join(header).exists(), "no {header} in {include:?}: run scripts/test");
        writeln!(source, "#include <{header}>").unwrap();
    }
    for (expression, value) in claims {
        writeln!(source, r#"_Static_assert(({expression}) == {value}, "ours is {value}");"#)
            .unwrap();
    }
    let file = tempfile::NamedTempFile::with_suffix(".c").unwrap();
    std::fs::write(&file, source).unwrap();
    let mut cc = Command::new("cc");
    let output = cc.arg("-fsyntax-only").arg("-I").arg(include).arg(file.path()).output().unwrap();
    if output.status.success() { Ok(()) } else { Err(String::from_utf8(output.stderr).unwrap()) }
}

#[test]
fn declarations_match_the_system_headers() {
    check(Path::new("/usr/include"), &claims(ADDED_SINCE_44)).unwrap_or_else(|e| panic!("{e}"));
}

#[test]
fn declarations_match_release_65() {
    let include = &format!(
        "/var/tmp/softverbs-tools-{}/rdma-core/include",
        rustix::process::geteuid().as_raw()
    );
    check(Path::new(include), &claims(&[])).unwrap_or_else(|e| panic!("{e}"));
}

#[test]
fn a_wrong_offset_is_caught() {
    let wrong = [("offsetof(struct ibv_sge, lkey)".to_owned(), 8)];
    assert!(check(Path::new("/usr/include"), &wrong).unwrap_err().contains("ours is 8"));
}
