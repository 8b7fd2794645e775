//! Answering the requests that iproute2's `rdma` sends to `NETLINK_RDMA`.

mod devices;
mod links;
mod numbers;
mod reply;
mod request;
mod resources;

use control::records::Kind;
use control::{Client, Settings};
use rustix::io::Errno;

use self::numbers::{Attribute, Command};
use self::reply::Attributes;
use self::request::Request;
use crate::Device;

/// Every device has one.
const PORT: u32 = 1;

/// Why a request is not carried out. `rdma` prints the reason, unless it is empty.
struct Refusal {
    errno: Errno,
    reason: String,
}

impl Refusal {
    fn new(errno: Errno, reason: impl Into<String>) -> Self {
        Self { errno, reason: reason.into() }
    }
}

impl From<control::Error> for Refusal {
    fn from(error: control::Error) -> Self {
        Self::new(Errno::from_raw_os_error(error.errno()), error.to_string())
    }
}

/// The payloads of the messages that answer a request.
type Outcome = Result<Vec<Attributes>, Refusal>;

/// The datagrams that answer `datagram`, for the socket that has this `port`. `None` if it has no
/// request about devices. `capabilities` are the `device_cap_flags` of every device.
pub fn answer(datagram: &[u8], port: u32, capabilities: u32) -> Option<Vec<Vec<u8>>> {
    let answer = |request: Request| {
        let outcome = carry_out(request.command()?, &request, capabilities);
        Some(reply::datagrams(&request, port, outcome))
    };
    let answers: Vec<_> = Request::all_in(datagram).filter_map(answer).collect();
    (!answers.is_empty()).then(|| answers.concat())
}

fn carry_out(command: Command, request: &Request, capabilities: u32) -> Outcome {
    let settings = &Settings::of_program()?.clone().with_added_devices();
    let client = &Client::connect(settings)?;
    let all = &Device::of_run(client, settings)?;
    let meant = || devices_meant(request, all);
    let one = || find(all, request.needed_number(Attribute::DevIndex)?);
    let list = |kind| resources::list(request, client, one()?, kind);
    match command {
        Command::GET => Ok(meant()?.iter().map(|it| devices::device(it, capabilities)).collect()),
        Command::PORT_GET => Ok(meant()?.iter().map(devices::port).collect()),
        Command::SYS_GET => Ok(vec![devices::system()]),
        Command::STAT_GET => devices::statistics(request, client, one()?),
        Command::STAT_GET_STATUS => Ok(vec![devices::counter_names(one()?)]),
        Command::RES_GET => resources::summaries(client, meant()?),
        Command::RES_QP_GET | Command::RES_QP_GET_RAW => list(Kind::Qp),
        Command::RES_CM_ID_GET => list(Kind::CmId),
        Command::RES_CQ_GET | Command::RES_CQ_GET_RAW => list(Kind::Cq),
        Command::RES_MR_GET | Command::RES_MR_GET_RAW => list(Kind::Mr),
        Command::RES_PD_GET => list(Kind::Pd),
        Command::RES_CTX_GET => list(Kind::Context),
        Command::RES_SRQ_GET | Command::RES_SRQ_GET_RAW => list(Kind::Srq),
        Command::NEWLINK => links::add(request, client, settings).map(|()| Vec::new()),
        Command::DELLINK => links::delete(one()?, settings).map(|()| Vec::new()),
        _ => Err(Refusal::new(
            Errno::OPNOTSUPP,
            "only showing, `link add` and `link delete` are supported",
        )),
    }
}

/// The device that a request names. A dump that names none is for all.
fn devices_meant<'a>(request: &Request, all: &'a [Device]) -> Result<&'a [Device], Refusal> {
    if let Some(port) = request.number(Attribute::PortIndex)?.filter(|port| *port != PORT) {
        return Err(Refusal::new(Errno::INVAL, format!("there is no port {port}")));
    }
    if request.is_dump() && request.number(Attribute::DevIndex)?.is_none() {
        return Ok(all);
    }
    find(all, request.needed_number(Attribute::DevIndex)?).map(std::slice::from_ref)
}

fn find(all: &[Device], index: u32) -> Result<&Device, Refusal> {
    let found = all.iter().find(|device| device.index == index);
    found.ok_or_else(|| Refusal::new(Errno::INVAL, format!("no device has index {index}")))
}

/// How every message about a device begins.
fn naming(device: &Device) -> Attributes {
    Attributes::default()
        .u32(Attribute::DevIndex, device.index)
        .text(Attribute::DevName, &device.name)
}
