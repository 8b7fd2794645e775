//! What a process of root's run may ask for once it has become another user.
//!
//! It gets none of the memory that another user's process shares, and sees no other run.

use control::protocol::{Call, ToBroker};
use control::{MemberKey, RunId, Scope};

use crate::clients::{ClientId, Clients};

/// Whom root has passed a connection to.
#[derive(Clone, Copy, Debug)]
pub struct OtherUser {
    pub uid: u32,
    pub run: RunId,
}

impl Clients {
    /// Whether `asker` may have the files of `member`, or send it any.
    pub fn may_inspect(&self, asker: ClientId, member: ClientId) -> bool {
        self.other_user(asker).is_none_or(|asker| {
            let is_in_run =
                |id| self.members.get(id).is_some_and(|it| it.runs().any(|run| run == asker.run));
            self.other_user(member).is_some_and(|it| it.uid == asker.uid) && is_in_run(&member)
        })
    }

    /// Narrows a message to the sender's run, and returns false if it must be refused. To name a run
    /// is to have been in it, since its id is a secret.
    pub fn restrict(&self, id: ClientId, message: &mut ToBroker) -> bool {
        let Some(OtherUser { uid, run }) = self.other_user(id) else { return true };
        // One that is no member may have ended just now, which is no fault of the asker's.
        let may_name = |key: &MemberKey| {
            self.may_inspect(id, (*key).into()) || !self.members.contains_key(&(*key).into())
        };
        let is_own = |client| self.other_user(client).is_some_and(|it| it.uid == uid);
        match message {
            ToBroker::OnBehalfOf { .. } => false,
            ToBroker::Call(_, Call::Counters(scope) | Call::Inject(scope, ..)) => match scope {
                Scope::Process(key) => may_name(key),
                Scope::Run(_) => true,
                Scope::All => {
                    *scope = Scope::Run(run);
                    true
                }
            },
            ToBroker::StatsSnapshot(key) => may_name(key),
            // The monitor of a run gets the record file of each process that ends.
            ToBroker::Monitor { run: monitored, .. } => {
                let mut members = self.members.iter();
                *monitored != run
                    && members.all(|(id, it)| is_own(*id) || it.runs().all(|it| it != *monitored))
            }
            ToBroker::Resume { slot, .. } => {
                self.processes.get(slot).is_none_or(|earlier| is_own(earlier.client))
            }
            _ => true,
        }
    }
}
