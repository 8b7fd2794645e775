//! The CM's ports, which all of the broker's processes share.

use std::collections::{BTreeMap, HashMap};
use std::net::IpAddr;
use std::ops::RangeInclusive;

use control::protocol::Refusal;
use control::{PortClaim, PortHolder};
use wire::Slot;
use wire::cm::{Denial, PortSpace};

pub type Owner = (Slot, PortHolder);

pub struct Ports {
    claims: BTreeMap<Owner, PortClaim>,
    owners: HashMap<(PortSpace, u16), Vec<Owner>>,
    ephemeral: RangeInclusive<u16>,
    random: fastrand::Rng,
}

impl Ports {
    pub fn new(ephemeral: RangeInclusive<u16>, seed: u64) -> Self {
        let random = fastrand::Rng::with_seed(seed);
        Self { claims: BTreeMap::new(), owners: HashMap::new(), ephemeral, random }
    }

    /// Grants a claim, in place of any that its owner had, unless it conflicts with another's.
    pub fn claim(&mut self, owner: Owner, mut claim: PortClaim) -> Result<PortClaim, Refusal> {
        if claim.port == 0 {
            claim.port = self.unused(claim.space).ok_or(Refusal::NoPort)?;
        }
        let others = self.holders(claim.space, claim.port).filter(|(other, _)| *other != owner);
        if let Some(refusal) = others.filter_map(|(_, held)| conflict(&claim, held)).next() {
            return Err(refusal);
        }
        self.set(owner, Some(claim));
        Ok(claim)
    }

    /// Grants up to `count` more claims like `model`, unless unused ports could be getting scarce.
    pub fn claim_spares(&mut self, slot: Slot, model: PortClaim, count: u8) -> Vec<PortClaim> {
        let grant = |_| {
            (self.owners.len() < self.ephemeral.len() / 2).then_some(())?;
            let claim = PortClaim { port: self.unused(model.space)?, ..model };
            self.set((slot, PortHolder::of_spare(&claim)), Some(claim));
            Some(claim)
        };
        (0..count).map_while(grant).collect()
    }

    pub fn set(&mut self, owner: Owner, claim: Option<PortClaim>) {
        if let Some(PortClaim { space, port, .. }) = self.claims.remove(&owner)
            && let Some(owners) = self.owners.get_mut(&(space, port))
        {
            owners.retain(|other| *other != owner);
            if owners.is_empty() {
                self.owners.remove(&(space, port));
            }
        }
        if let Some(claim) = claim {
            self.owners.entry((claim.space, claim.port)).or_default().push(owner);
            self.claims.insert(owner, claim);
        }
    }

    pub fn release_all(&mut self, slot: Slot) {
        let held = self.claims.range((slot, PortHolder(0))..=(slot, PortHolder(u64::MAX)));
        for owner in held.map(|(owner, _)| *owner).collect::<Vec<_>>() {
            self.set(owner, None);
        }
    }

    /// Who takes requests for this port and address. A request may lack a valid address.
    pub fn listener(
        &self,
        space: PortSpace,
        port: u16,
        address: Option<IpAddr>,
    ) -> Result<Owner, Denial> {
        let mut listeners =
            self.holders(space, port).filter(|(_, claim)| claim.listening).peekable();
        listeners.peek().ok_or(Denial::NoService)?;
        let found =
            listeners.find(|(_, claim)| address.is_some_and(|address| covers(claim, address)));
        found.map(|(owner, _)| owner).ok_or(Denial::Declined)
    }

    /// The processes that listen on every address.
    pub fn wildcard_listeners(&self) -> impl Iterator<Item = Slot> {
        let claims = self.claims.iter();
        claims.filter(|(_, it)| it.listening && it.address.is_unspecified()).map(|(it, _)| it.0)
    }

    fn holders(&self, space: PortSpace, port: u16) -> impl Iterator<Item = (Owner, &PortClaim)> {
        let owners = self.owners.get(&(space, port)).into_iter().flatten();
        owners.map(|owner| (*owner, &self.claims[owner]))
    }

    fn unused(&mut self, space: PortSpace) -> Option<u16> {
        let start = self.random.u16(self.ephemeral.clone());
        let mut ports = (start..=*self.ephemeral.end()).chain(*self.ephemeral.start()..start);
        ports.find(|port| !self.owners.contains_key(&(space, *port)))
    }
}

fn covers(claim: &PortClaim, address: IpAddr) -> bool {
    if claim.address.is_unspecified() {
        !claim.only_family || claim.address.is_ipv4() == address.is_ipv4()
    } else {
        claim.address.to_canonical() == address.to_canonical()
    }
}

fn conflict(new: &PortClaim, held: &PortClaim) -> Option<Refusal> {
    let both = |test: fn(&PortClaim) -> bool| test(new) && test(held);
    let apart = both(|claim| claim.only_family) && new.address.is_ipv4() != held.address.is_ipv4();
    if apart || both(|claim| claim.shared && !claim.listening) {
        None
    } else if !both(|claim| !claim.address.is_unspecified()) {
        Some(Refusal::WildcardConflict { port: new.port, holder: held.address })
    } else {
        covers(held, new.address)
            .then_some(Refusal::PortInUse { port: new.port, holder: held.address })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn owner(slot: usize, holder: u64) -> Owner {
        (Slot::new(slot).unwrap(), PortHolder(holder))
    }

    /// An address, then any of `shared`, `only` and `listening`.
    fn claim(words: &str) -> PortClaim {
        PortClaim {
            space: PortSpace::Tcp,
            address: words.split(' ').next().unwrap().parse().unwrap(),
            port: 7,
            shared: words.contains("shared"),
            only_family: words.contains("only"),
            listening: words.contains("listening"),
        }
    }

    #[test]
    fn claims_conflict_as_on_linux() {
        for (held, new, expected) in [
            ("10.0.0.1", "10.0.0.1", "in use"),
            ("10.0.0.1", "10.0.0.2", "granted"),
            ("10.0.0.1", "0.0.0.0", "wildcard"),
            ("0.0.0.0 only", "::", "wildcard"),
            ("0.0.0.0 only", ":: only", "granted"),
            ("0.0.0.0 shared", "10.0.0.1 shared", "granted"),
            ("10.0.0.1 shared", "10.0.0.1", "in use"),
            ("10.0.0.1 shared", "10.0.0.1 shared listening", "in use"),
            ("10.0.0.1 shared listening", "10.0.0.1 shared", "in use"),
        ] {
            let mut ports = Ports::new(1..=2, 0);
            ports.claim(owner(1, 1), claim(held)).unwrap();
            let outcome = match ports.claim(owner(2, 1), claim(new)) {
                Ok(_) => "granted",
                Err(Refusal::PortInUse { .. }) => "in use",
                Err(_) => "wildcard",
            };
            assert_eq!(outcome, expected, "{new} after {held}");
        }
    }

    #[test]
    fn ephemeral_ports_run_out_and_come_back_with_their_process() {
        let (mut ports, any) = (Ports::new(10..=11, 0), PortClaim { port: 0, ..claim("0.0.0.0") });
        let granted = [1, 2].map(|holder| ports.claim(owner(1, holder), any).unwrap().port);
        assert!(matches!(granted, [10, 11] | [11, 10]));
        assert_eq!(ports.claim(owner(2, 1), any), Err(Refusal::NoPort));
        ports.release_all(owner(1, 0).0);
        assert!(ports.claims.is_empty() && ports.owners.is_empty());
    }

    #[test]
    fn spares_leave_half_of_the_ports() {
        let mut ports = Ports::new(10..=19, 0);
        assert_eq!(ports.claim_spares(owner(1, 0).0, claim("0.0.0.0"), 3).len(), 3);
        assert_eq!(ports.claim_spares(owner(2, 0).0, claim("0.0.0.0"), 3).len(), 2);
    }

    #[test]
    fn a_request_finds_the_listener_that_covers_it() {
        for (held, address, expected) in [
            ("::", "10.0.0.1", Err(Denial::NoService)),
            (":: listening", "10.0.0.1", Ok(owner(1, 1))),
            (":: only listening", "10.0.0.1", Err(Denial::Declined)),
            ("127.0.0.1 listening", "10.0.0.1", Err(Denial::Declined)),
            ("10.0.0.1 listening", "10.0.0.1", Ok(owner(1, 1))),
        ] {
            let mut ports = Ports::new(1..=2, 0);
            ports.claim(owner(1, 1), claim(held)).unwrap();
            assert_eq!(ports.listener(PortSpace::Tcp, 7, address.parse().ok()), expected, "{held}");
        }
    }
}
