//! Ports taken ahead of need, so that a burst of binds to port 0 need not wait for the broker.

use crate::{CmAction, PortClaim, PortHolder};

/// A process has no spares until it has asked so often without releasing a port.
const BURST: u8 = 8;
const MOST: u8 = 32;

#[derive(Default)]
pub(crate) struct Spares {
    held: Vec<PortClaim>,
    /// The changes of holder, which the broker hears of just before whatever is sent next.
    pub untold: Vec<CmAction>,
    streak: u8,
}

impl PortHolder {
    /// Holds a granted claim until an id needs it. No id has a number this high.
    pub fn of_spare(claim: &PortClaim) -> Self {
        Self(1 << 63 | (claim.space as u64) << 16 | u64::from(claim.port))
    }
}

impl Spares {
    /// How many to ask for along with `wanted`. Others could join a shared port, so it has none.
    pub fn order(&mut self, wanted: &PortClaim) -> u8 {
        if wanted.port != 0 || wanted.shared {
            return 0;
        }
        self.streak = MOST.min(self.streak + 1);
        let room = usize::from(MOST).saturating_sub(self.held.len()) as u8;
        if self.streak < BURST { 0 } else { self.streak.min(room) }
    }

    pub fn add(&mut self, claim: PortClaim) {
        self.held.push(claim);
    }

    /// A spare is like `wanted` in all but its port, so others cannot tell when it changes hands.
    pub fn take(&mut self, wanted: &PortClaim) -> Option<PortClaim> {
        let index = self.held.iter().position(|it| PortClaim { port: 0, ..*it } == *wanted)?;
        Some(self.held.swap_remove(index))
    }

    /// Ends the burst, and returns the actions that free what is left.
    pub fn give_back(&mut self) -> Vec<CmAction> {
        self.streak = 0;
        self.held.drain(..).map(|it| CmAction::Port(PortHolder::of_spare(&it), None)).collect()
    }
}
