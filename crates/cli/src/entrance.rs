//! Handing out connections to a host's broker, to those who cannot reach it themselves: other nodes,
//! and the processes of root's run that have changed user.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use anyhow::{Context, Result};
use control::Settings;
use control::agent::{self, BrokerConnection, FromAgent};
use control::connection::{Connection, Delivery};

pub struct Entrance {
    listener: OwnedFd,
    settings: Settings,
}

impl Entrance {
    /// Anybody who can find the socket may connect, so its folder must be the run's secret.
    pub fn open(settings: &Settings) -> Result<Self> {
        let folder = settings.cluster.as_ref().or(settings.shared.as_ref());
        let (folder, name) = (folder.context("there is no run")?, agent::entrance(settings.node));
        let listener = os::unix::listen_in(folder, &name)?;
        crate::scratch::open_to_run(&folder.join(name))?;
        Ok(Self { listener, settings: settings.clone() })
    }

    /// Answers all who are waiting. Without a descriptor to spare, they wait for the next call.
    pub fn serve(&self) {
        while let Ok(Some(socket)) = os::unix::accept(&self.listener) {
            let user = os::unix::peer_uid(&socket).map_err(Into::into);
            let broker = user.and_then(|user| BrokerConnection::open(&self.settings, user));
            let (reply, fd) = match &broker {
                Ok(broker) => (FromAgent::Broker, Some(broker.as_fd())),
                Err(error) => {
                    (FromAgent::Failed { errno: error.errno(), message: error.to_string() }, None)
                }
            };
            // The caller may have gone.
            let _ = Connection::new(socket).send(&reply, fd.as_slice(), Delivery::Reliable);
        }
    }
}

impl AsFd for Entrance {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.listener.as_fd()
    }
}
