//! How users write a fault.

use std::fmt;
use std::net::IpAddr;
use std::num::NonZeroU64;
use std::str::FromStr;
use std::time::Duration;

use nix::errno::Errno;
use queue::Status;
use serde::{Deserialize, Serialize};

use super::{Aim, Fault, GidChoice, Limit, PacketFault};
use crate::{GID_TABLE_LEN, choose, duration};

const LONGEST: usize = 200;
const LONGEST_DELAY: Duration = Duration::from_secs(60);

pub const FAULT_FORMS: &str = "\
A fault is FAULT[@WHEN][,AIM]..., where FAULT is one of
  loss=1%  reorder=1%  duplicate=1%  corrupt=1%  delay=2ms  partition
  fatal  remove  port-down  port-up  gid-remove=INDEX|ADDRESS  gid-add=ADDRESS
  request=STATUS    such as request=RETRY_EXC_ERR@5
  CALL[=ERRNO]      such as ibv_reg_mr=ENOMEM@3
  LIMIT=N           such as memlock=64K or max_qp=100
  late[=TIME]  clear
  crash  start      for a node of a cluster, such as crash,node=node2
WHEN is a time such as 2s, or a count: of that call for CALL, and otherwise of send requests.
AIM is node=NAME, device=NAME, peer=NODE|ADDRESS, or process=N for the Nth to use RDMA.";

/// What a fault waits for, in each process.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum When {
    Now,
    After(Duration),
    Nth(NonZeroU64),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct FaultSpec {
    pub fault: Fault,
    pub when: When,
    pub aim: Aim,
}

impl FaultSpec {
    /// Whether it passes over the traffic that goes through shared memory.
    pub fn needs_packets(&self) -> bool {
        self.fault.is_random() || matches!(self.fault, Fault::Delay(_)) && self.aim.narrows_paths()
    }

    /// Whether nothing is left of an `earlier` fault of the same process after this one.
    pub fn replaces(&self, earlier: &Self) -> bool {
        self.fault.replaces(earlier.fault) && self.aim.covers_paths_of(&earlier.aim)
    }
}

impl FromStr for FaultSpec {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        if text.len() > LONGEST {
            return Err(format!("a fault has at most {LONGEST} bytes"));
        }
        parse(&text.to_lowercase().split_whitespace().collect::<String>())
            .map_err(|cause| format!("{cause}\n{FAULT_FORMS}"))
    }
}

fn split(text: &str, at: char) -> (&str, Option<&str>) {
    text.split_once(at).map_or((text, None), |(before, after)| (before, Some(after)))
}

fn parse(text: &str) -> Result<FaultSpec, String> {
    let (text, aim) = split(text, ',');
    let (text, when) = split(text, '@');
    let when = match when {
        None => When::Now,
        Some(text) if text.ends_with(char::is_alphabetic) => When::After(duration::parse(text)?),
        Some(text) => When::Nth(text.parse().map_err(|_| "expected a count from 1, or a time")?),
    };
    let (name, value) = split(text, '=');
    let fault = parse_fault(name, value)?;
    let aim = Aim::parse(aim.unwrap_or_default(), fault)?;
    let is_for_whole_node = aim.node.is_some() && aim.process.is_none();
    if fault.is_of_power() && (!is_for_whole_node || matches!(when, When::Nth(_))) {
        return Err(format!(
            "{fault} takes a node and perhaps a time, as in {fault}@2s,node=node2"
        ));
    }
    Ok(FaultSpec { fault, when, aim })
}

fn parse_fault(name: &str, value: Option<&str>) -> Result<Fault, String> {
    let name = &*name.replace('-', "_");
    let needed = || value.ok_or(format!("{name} needs a value"));
    if let Ok(fault) = choose(name, &Fault::PLAIN, Fault::name) {
        return value.map_or(Ok(fault), |_| Err(format!("{fault} takes no value")));
    }
    if let Ok(packet_fault) = choose(name, &PacketFault::ALL, PacketFault::name) {
        return Ok(Fault::Packets(packet_fault, parse_share(needed()?)?));
    }
    if name.starts_with("ibv_") || name.starts_with("rdma_") {
        let call: super::FallibleCall = name.parse()?;
        return Ok(Fault::Call(call, value.map_or(Ok(call.usual_errno()), parse_errno)?));
    }
    if name.starts_with("max") || name == "memlock" {
        let limit = choose(name, Limit::ALL, Limit::name)?;
        let size = duration::check_digits(needed()?)?;
        let most = parse_size::Config::new().with_binary().parse_size(size);
        return Ok(Fault::Limit(limit, most.map_err(|_| "expected a number such as 100 or 64K")?));
    }
    match &*name.replace('_', "") {
        "delay" => parse_delay(needed()?).map(Fault::Delay),
        "late" => parse_delay(value.unwrap_or("10ms")).map(Fault::Late),
        "request" => parse_status(needed()?).map(Fault::Request),
        "gidadd" => parse_address(needed()?).map(Fault::GidAdd),
        "gidremove" => Ok(Fault::GidRemove(match needed()?.parse::<u64>() {
            Ok(index) if index < GID_TABLE_LEN as u64 => GidChoice::Index(index as u8),
            Ok(_) => return Err(format!("a GID index is below {GID_TABLE_LEN}")),
            Err(_) => GidChoice::Address(parse_address(needed()?)?),
        })),
        _ => Err("there is no such fault".into()),
    }
}

fn parse_delay(text: &str) -> Result<Duration, String> {
    let time = duration::parse(text)?;
    (time <= LONGEST_DELAY).then_some(time).ok_or_else(|| "a delay is at most a minute".into())
}

/// In millionths.
fn parse_share(text: &str) -> Result<u32, String> {
    match text.strip_suffix('%').and_then(|number| number.parse::<f64>().ok()) {
        Some(percent) if percent == 0.0 || (0.0001..=100.0).contains(&percent) => {
            Ok((percent * 1e4).round() as u32)
        }
        _ => Err("expected a share from 0.0001% to 100%, with its sign".into()),
    }
}

fn parse_errno(text: &str) -> Result<Errno, String> {
    let is_meant = |(number, errno): &(i32, Errno)| {
        *errno != Errno::UnknownErrno
            && (format!("{errno:?}").eq_ignore_ascii_case(text) || text.parse() == Ok(*number))
    };
    let found = (1..256).map(|number| (number, Errno::from_raw(number))).find(is_meant);
    found.map(|(_, errno)| errno).ok_or_else(|| "expected an errno such as ENOMEM".into())
}

fn parse_status(text: &str) -> Result<Status, String> {
    let is_cause = |status: &Status| !matches!(status, Status::Success | Status::Flushed);
    let causes: Vec<_> = Status::ALL.iter().copied().filter(is_cause).collect();
    choose(text.trim_start_matches("ibv_wc_"), &causes, Status::name)
}

pub(super) fn parse_address(text: &str) -> Result<IpAddr, String> {
    let address = text.parse().map(|address: IpAddr| address.to_canonical()).ok();
    address
        .filter(|address| !address.is_unspecified() && !address.is_multicast())
        .ok_or_else(|| "expected a unicast IP address".into())
}

impl fmt::Display for Fault {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self::Packets(packet_fault, share) => {
                write!(f, "{}={}%", packet_fault.name(), f64::from(share) / 1e4)
            }
            Self::Delay(time) => write!(f, "delay={}", humantime::format_duration(time)),
            Self::GidRemove(GidChoice::Index(index)) => write!(f, "gid-remove={index}"),
            Self::GidRemove(GidChoice::Address(address)) => write!(f, "gid-remove={address}"),
            Self::Late(time) => write!(f, "late={}", humantime::format_duration(time)),
            Self::GidAdd(address) => write!(f, "gid-add={address}"),
            Self::Request(status) => write!(f, "request={status}"),
            Self::Call(call, errno) => write!(f, "{call}={errno:?}"),
            Self::Limit(limit, most) => write!(f, "{}={most}", limit.name()),
            plain => f.write_str(plain.name()),
        }
    }
}

impl fmt::Display for FaultSpec {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}", self.fault)?;
        match self.when {
            When::Now => {}
            When::After(time) => write!(f, "@{}", humantime::format_duration(time))?,
            When::Nth(count) => write!(f, "@{count}")?,
        }
        self.aim.fmt(f)
    }
}

impl TryFrom<String> for FaultSpec {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        text.parse()
    }
}

impl From<FaultSpec> for String {
    fn from(spec: FaultSpec) -> Self {
        spec.to_string()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ordinary_spellings_mean_the_same_and_print_as_they_parse() {
        for (text, normal) in [
            (" Port Down ", "port-down"),
            ("PORT_DOWN @ 1.5 S", "port-down@1s 500ms"),
            ("Loss = 0.25 %", "loss=0.25%"),
            ("delay=2MS@7, Process=2", "delay=2ms@7,process=2"),
            ("ibv_create_qp_ex@3", "ibv_create_qp=ENOMEM@3"),
            ("RDMA-CONNECT=110", "rdma_connect=ETIMEDOUT"),
            ("request=ibv_wc_rem_access_err", "request=REM_ACCESS_ERR"),
            ("memlock=64k", "memlock=65536"),
            ("max-mr-size=1 GiB", "max_mr_size=1073741824"),
            ("gid remove=::FFFF:10.0.0.1", "gid-remove=10.0.0.1"),
            ("gid-remove=3", "gid-remove=3"),
        ] {
            let spec: FaultSpec = text.parse().unwrap();
            assert_eq!(spec.to_string(), normal);
            assert_eq!(normal.parse(), Ok(spec));
        }
    }

    #[test]
    fn a_bad_spec_is_told_its_cause() {
        for (text, cause) in [
            ("unplug", "no such fault"),
            ("loss", "needs a value"),
            ("loss=1", "with its sign"),
            ("loss=101%", "to 100%"),
            ("loss=nan%", "to 100%"),
            ("loss=1%,delay=2ms", "by itself"),
            ("fatal=1", "takes no value"),
            ("fatal@0", "from 1"),
            ("delay=2h", "at most a minute"),
            ("ibv_dereg_mr", "ibv_reg_mr"),
            ("ibv_reg_mr=ENOPE", "an errno"),
            ("request=SUCCESS", "RETRY_EXC_ERR"),
            ("max_qps=1", "max_qp_wr"),
            ("max_qp=-1", "a number"),
            ("max_qp=184467440737095516155", "at most 20 digits"),
            ("delay=18446744073709551615s 1000000000ns", "at most 20 digits"),
            ("gid-remove=64", "below 64"),
            ("gid-add=::", "unicast"),
        ] {
            let error = text.parse::<FaultSpec>().unwrap_err();
            assert!(error.lines().next().unwrap().contains(cause), "{text}: {error}");
        }
    }
}
