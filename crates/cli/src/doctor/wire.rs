//! Whether packets can reach this host's processes, and how many can wait for them.

use anyhow::Result;
use control::protocol::{Discard, PortStatus};
use control::{Client, Error, Interface, LinkChoice, NAT_ADVICE, Settings};

use super::Finding;

/// Holds a whole message of 1 MiB, with the kernel's overhead for each packet.
const AMPLE_BUFFER: usize = 2 << 20;

pub fn port(settings: &Settings) -> Result<Finding> {
    let discards = match Client::connect(settings)?.port_status() {
        Ok(PortStatus::Free) => {
            return Ok(Finding::Fine("UDP 4791 is free, and opens when a program needs it".into()));
        }
        Ok(PortStatus::Open { discards }) => discards,
        Err(Error::Refused(cause)) if settings.link == LinkChoice::Udp => {
            return Ok(Finding::Problem(format!("{cause}, so `--link udp` cannot work")));
        }
        Err(Error::Refused(cause)) => {
            return Ok(Finding::Note(format!(
                "{cause}, so only peers on this host can be reached"
            )));
        }
        Err(error) => return Err(error.into()),
    };
    let counts: Vec<_> = discards.iter().map(|(cause, count)| format!("{count} {cause}")).collect();
    let advice = if discards.contains_key(&Discard::Icrc) { NAT_ADVICE } else { "" };
    Ok(match counts.join("; ").as_str() {
        "" => Finding::Fine("UDP 4791 is open for this user's programs".into()),
        counts => {
            Finding::Note(format!("UDP 4791 is open, and the broker has dropped: {counts}{advice}"))
        }
    })
}

pub fn nics(settings: &Settings) -> Result<Vec<Finding>> {
    let host = crate::session::host(settings)?;
    let interfaces =
        host.devices(settings)?.into_iter().filter_map(|it| host.interface(it.interface));
    Ok(interfaces.filter_map(Interface::explain_nic).map(Finding::Note).collect())
}

pub fn buffers() -> Result<Finding> {
    Ok(judge_buffer(os::udp::receive_buffer_limit()?))
}

fn judge_buffer(limit: usize) -> Finding {
    if limit >= AMPLE_BUFFER {
        return Finding::Fine(format!("a socket may hold {} KiB of packets", limit >> 10));
    }
    Finding::Note(format!(
        "net.core.rmem_max is {limit}, so bursts from other hosts are dropped and sent again, \
         which is slower; `sysctl -w net.core.rmem_max=8388608` on the host cures that"
    ))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_usual_default_is_too_small() {
        let named = |text: &str| text.starts_with("net.core.rmem_max is 212992");
        assert!(matches!(judge_buffer(212_992), Finding::Note(text) if named(&text)));
        assert!(matches!(judge_buffer(4 << 20), Finding::Fine(_)));
    }
}
