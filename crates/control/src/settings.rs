//! What `softverbs run` tells the libraries, through the environment.

use std::ffi::OsString;
use std::fmt;
use std::path::PathBuf;
use std::str::FromStr;

use once_cell::race::OnceBox;
use rustix::rand::GetRandomFlags;
use serde::{Deserialize, Serialize};
use wire::Slot;

use crate::{
    ChaosKind, ChaosKinds, DeviceProfile, Error, FaultSpec, Node, Result, choose, enclosing,
};

pub(crate) const INSTANCE: &str = "SOFTVERBS_INSTANCE";
const RUN: &str = "SOFTVERBS_RUN";
const OUTER_RUNS: &str = "SOFTVERBS_OUTER_RUNS";
const AUDITED: &str = "SOFTVERBS_AUDITED";
const DEVICES: &str = "SOFTVERBS_DEVICES";
const QUIET: &str = "SOFTVERBS_QUIET";
const LINK: &str = "SOFTVERBS_LINK";
const LOCAL: &str = "SOFTVERBS_LOCAL";
const BACKTRACE: &str = "SOFTVERBS_BACKTRACE";
const NO_FAST_PATHS: &str = "SOFTVERBS_NO_FAST_PATHS";
const PROFILE: &str = "SOFTVERBS_PROFILE";
const SYSFS: &str = "SOFTVERBS_SYSFS";
const FAULTS: &str = "SOFTVERBS_FAULTS";
const CHAOS: &str = "SOFTVERBS_CHAOS";
const SEED: &str = "SOFTVERBS_SEED";
const CAPTURE: &str = "SOFTVERBS_CAPTURE";
const TRACE: &str = "SOFTVERBS_TRACE";
const CALL_LOG: &str = "SOFTVERBS_CALL_LOG";
const CLUSTER: &str = "SOFTVERBS_CLUSTER";
const SHARED: &str = "SOFTVERBS_SHARED";
const NODES: &str = "SOFTVERBS_NODES";
const NODE: &str = "SOFTVERBS_NODE";
const EXECUTABLE: &str = "SOFTVERBS_EXE";

/// A device's name must fit `ibv_device.name`, and an instance's a socket address.
pub(crate) const MAX_NAME_LEN: usize = 63;
const MAX_INTERFACE_LEN: usize = 15;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Settings {
    /// Names a private broker. Processes of different instances do not see each other.
    pub instance: Option<String>,
    /// Set only while a `softverbs run` keeps a broker for this process, so not by `softverbs env`.
    pub run: Option<RunId>,
    /// The runs that enclose it, from the nearest outwards. They hear all that it does.
    pub outer_runs: Vec<RunId>,
    /// Whether any of these runs wants to hear of findings.
    pub audited: bool,
    /// Replaces the default devices, unless it is empty.
    pub devices: Vec<DeviceSpec>,
    pub profile: DeviceProfile,
    /// The folder for what programs see under `/sys` and `/dev`.
    pub sysfs: Option<PathBuf>,
    pub quiet: bool,
    pub link: LinkChoice,
    /// Keeps other hosts out.
    pub local: bool,
    /// Records where each object is created, for a run to show.
    pub backtrace: bool,
    /// Sends every request the general way.
    pub no_fast_paths: bool,
    /// Those that each process starts with.
    pub faults: Vec<FaultSpec>,
    pub chaos: Option<ChaosKinds>,
    pub seed: Option<u64>,
    /// The socket on which a run takes copies of packets.
    pub capture: Option<PathBuf>,
    /// The file to which processes append the events of a trace.
    pub trace: Option<PathBuf>,
    /// The file in which a sweep learns of each fallible call.
    pub call_log: Option<PathBuf>,
    /// The folder of the cluster that this process is in, how many nodes that has, and which is ours.
    pub cluster: Option<PathBuf>,
    pub nodes: u8,
    pub node: Option<Node>,
    /// Whether `node` is only the one whose broker is meant. It has no variable.
    pub is_other_node: bool,
    /// In a run that root has started, the folder that its processes of any user can reach.
    pub shared: Option<PathBuf>,
    /// The `softverbs` command, which is also the broker.
    pub executable: Option<PathBuf>,
}

impl Settings {
    /// Every variable that [`Self::from_env`] reads. An empty one counts as unset.
    pub const VARIABLES: [&str; 23] = [
        INSTANCE,
        RUN,
        OUTER_RUNS,
        AUDITED,
        DEVICES,
        PROFILE,
        SYSFS,
        QUIET,
        LINK,
        LOCAL,
        BACKTRACE,
        NO_FAST_PATHS,
        FAULTS,
        CHAOS,
        SEED,
        CAPTURE,
        TRACE,
        CALL_LOG,
        CLUSTER,
        NODES,
        NODE,
        SHARED,
        EXECUTABLE,
    ];

    pub fn from_env() -> Result<Self> {
        Self::from_lookup(|variable| std::env::var_os(variable))
    }

    /// Like [`Self::from_env`], and bound by the run that this process is in.
    pub fn of_command() -> Result<Self> {
        Self::within_run(|variable| std::env::var_os(variable)).map(Self::with_added_devices)
    }

    /// The libraries' settings, from the environment as it was when they were loaded. The program
    /// may since have cleared it, and may be changing it on another thread.
    pub fn of_program() -> Result<&'static Self> {
        static SETTINGS: OnceBox<Settings> = OnceBox::new();
        SETTINGS.get_or_try_init(|| {
            let _no_cancel = os::thread::NoCancel::begin();
            let variables = os::environment::at_load();
            let settings = Self::within_run(|variable| enclosing::lookup(variables, variable))?;
            if settings.executable.is_none() {
                return Err(Error::NoSettings);
            }
            Ok(Box::new(settings))
        })
    }

    fn within_run(own: impl Fn(&str) -> Option<OsString>) -> Result<Self> {
        let Some(variables) = enclosing::variables() else { return Self::from_lookup(own) };
        let of_run = |variable: &str| enclosing::lookup(&variables, variable);
        // Both `run` and `env` set this one, so without it the environment has been scrubbed.
        let settings = match own(EXECUTABLE) {
            Some(_) => Self::from_lookup(own)?,
            None => Self::from_lookup(|variable| own(variable).or_else(|| of_run(variable)))?,
        };
        settings.bound_by(Self::from_lookup(of_run)?)
    }

    /// Keeps what an enclosing run has promised, whatever has become of the variables.
    fn bound_by(mut self, run: Self) -> Result<Self> {
        if run.audited && self.instance != run.instance {
            return Err(Error::Setting {
                variable: INSTANCE,
                value: self.instance.unwrap_or_default(),
                reason: "it would hide this process from the --strict or --report of its run"
                    .into(),
            });
        }
        if !self.runs().any(|it| Some(it) == run.run) {
            (self.run, self.outer_runs) = (run.run, run.outer_runs);
        }
        // Launchers copy the variables of one node to the others.
        if run.node.is_some() && self.node != run.node {
            (self.node, self.sysfs) = (run.node, run.sysfs);
        }
        self.audited |= run.audited;
        self.local |= run.local;
        Ok(self)
    }

    /// The settings with which to reach the broker of each node, or else only of this host.
    pub fn of_each_host(&self) -> Vec<Self> {
        if self.cluster.is_none() {
            return vec![self.clone()];
        }
        let on = |node| Self {
            node: Some(node),
            is_other_node: self.node != Some(node),
            ..self.clone()
        };
        Node::all(self.nodes).map(on).collect()
    }

    pub fn has_chaos(&self, kind: ChaosKind) -> bool {
        self.chaos.is_some_and(|kinds| kinds.contains(kind))
    }

    /// The process's own run, then those that enclose it.
    pub fn runs(&self) -> impl Iterator<Item = RunId> {
        self.run.into_iter().chain(self.outer_runs.iter().copied())
    }

    /// Makes way for a new run, or for `softverbs env`, inside the present one.
    pub fn nest(&mut self) {
        if let Some(run) = self.run.take().filter(|run| !self.outer_runs.contains(run)) {
            self.outer_runs.insert(0, run);
        }
    }

    /// The variables from which [`Self::from_env`] makes these settings, less the unset ones.
    pub fn to_env(&self) -> Vec<(&'static str, OsString)> {
        let devices: Vec<_> = self.devices.iter().map(DeviceSpec::to_string).collect();
        let faults: Vec<_> = self.faults.iter().map(FaultSpec::to_string).collect();
        let outer_runs: Vec<_> = self.outer_runs.iter().map(RunId::to_string).collect();
        let values = [
            self.instance.clone().map(OsString::from),
            self.run.map(|run| run.to_string().into()),
            (!outer_runs.is_empty()).then(|| outer_runs.join(",").into()),
            self.audited.then(|| "1".into()),
            (!devices.is_empty()).then(|| devices.join(",").into()),
            (self.profile != DeviceProfile::Roce).then(|| self.profile.to_string().into()),
            self.sysfs.clone().map(OsString::from),
            self.quiet.then(|| "1".into()),
            (self.link == LinkChoice::Udp).then(|| "udp".into()),
            self.local.then(|| "1".into()),
            self.backtrace.then(|| "1".into()),
            self.no_fast_paths.then(|| "1".into()),
            (!faults.is_empty()).then(|| faults.join(";").into()),
            self.chaos.map(|kinds| kinds.to_string().into()),
            self.seed.map(|seed| seed.to_string().into()),
            self.capture.clone().map(OsString::from),
            self.trace.clone().map(OsString::from),
            self.call_log.clone().map(OsString::from),
            self.cluster.clone().map(OsString::from),
            (self.nodes > 0).then(|| self.nodes.to_string().into()),
            self.node.map(|node| node.to_string().into()),
            self.shared.clone().map(OsString::from),
            self.executable.clone().map(OsString::from),
        ];
        Self::VARIABLES
            .into_iter()
            .zip(values)
            .filter_map(|(name, value)| Some((name, value?)))
            .collect()
    }

    /// The abstract socket on which this user's broker listens.
    pub fn broker_socket(&self) -> String {
        let user = rustix::process::geteuid().as_raw();
        format!("softverbs/{user}/{}", self.instance.as_deref().unwrap_or_default())
    }

    /// The abstract name that the holder of `slot` keeps bound, so that the lease outlives a broker.
    pub fn slot_socket(&self, slot: Slot) -> String {
        format!("{}/{}", self.broker_socket(), slot.index())
    }

    fn from_lookup(lookup: impl Fn(&str) -> Option<OsString>) -> Result<Self> {
        let is_blank = |value: &OsString| value.as_encoded_bytes().trim_ascii().is_empty();
        let get = |variable| lookup(variable).filter(|value| !is_blank(value));
        let switch = |variable| get(variable).is_some_and(|it| is_on(&it.to_string_lossy()));
        Ok(Self {
            instance: parse(INSTANCE, get(INSTANCE), parse_name)?,
            run: parse(RUN, get(RUN), str::parse)?,
            outer_runs: parse(OUTER_RUNS, get(OUTER_RUNS), |text| parse_list(text, ','))?
                .unwrap_or_default(),
            audited: switch(AUDITED),
            devices: parse(DEVICES, get(DEVICES), parse_devices)?.unwrap_or_default(),
            profile: parse(PROFILE, get(PROFILE), str::parse)?.unwrap_or_default(),
            sysfs: get(SYSFS).map(PathBuf::from),
            quiet: switch(QUIET),
            link: parse(LINK, get(LINK), str::parse)?.unwrap_or_default(),
            local: switch(LOCAL),
            backtrace: switch(BACKTRACE),
            no_fast_paths: switch(NO_FAST_PATHS),
            faults: parse(FAULTS, get(FAULTS), parse_faults)?.unwrap_or_default(),
            chaos: parse(CHAOS, get(CHAOS), str::parse)?,
            seed: parse(SEED, get(SEED), parse_number)?,
            capture: get(CAPTURE).map(PathBuf::from),
            trace: get(TRACE).map(PathBuf::from),
            call_log: get(CALL_LOG).map(PathBuf::from),
            cluster: get(CLUSTER).map(PathBuf::from),
            nodes: parse(NODES, get(NODES), parse_number)?.unwrap_or(0),
            node: parse(NODE, get(NODE), str::parse)?,
            is_other_node: false,
            shared: get(SHARED).map(PathBuf::from),
            executable: get(EXECUTABLE).map(PathBuf::from),
        })
    }
}

fn parse<T>(
    variable: &'static str,
    value: Option<OsString>,
    parser: fn(&str) -> Result<T, String>,
) -> Result<Option<T>> {
    let Some(value) = value else { return Ok(None) };
    let value = value.to_string_lossy().into_owned();
    parser(value.trim()).map(Some).map_err(|reason| Error::Setting { variable, value, reason })
}

fn parse_number<T: FromStr>(text: &str) -> Result<T, String> {
    text.parse().or(Err("expected a number".into()))
}

fn parse_name(name: &str) -> Result<String, String> {
    let allowed = |c: char| c.is_ascii_alphanumeric() || "_-.".contains(c);
    if name.is_empty()
        || name.len() > MAX_NAME_LEN
        || name.starts_with('.')
        || !name.chars().all(allowed)
    {
        return Err(format!(
            "a name is 1 to {MAX_NAME_LEN} letters, digits, `_`, `-` or `.`, and does not start with `.`"
        ));
    }
    Ok(name.to_owned())
}

fn parse_devices(list: &str) -> Result<Vec<DeviceSpec>, String> {
    parse_list(list, ',')
}

fn parse_faults(list: &str) -> Result<Vec<FaultSpec>, String> {
    parse_list(list, ';')
}

/// Blank items are passed over, since scripts that build a list leave separators at its ends.
pub fn parse_list<T: FromStr<Err = String>>(list: &str, separator: char) -> Result<Vec<T>, String> {
    list.split(separator).map(str::trim).filter(|item| !item.is_empty()).map(str::parse).collect()
}

fn is_on(text: &str) -> bool {
    choose(text, &["0", "false", "no", "off"], |word| word).is_err()
}

/// How to reach a peer on this host.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum LinkChoice {
    /// Through shared memory, unless the peer asks for packets.
    #[default]
    Auto,
    Udp,
}

impl FromStr for LinkChoice {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match text.trim().to_ascii_lowercase().as_str() {
            "auto" => Ok(Self::Auto),
            "udp" => Ok(Self::Udp),
            _ => Err("expected `auto` or `udp`".into()),
        }
    }
}

/// Tells the processes of one `softverbs run` from all others.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct RunId(u64);

impl RunId {
    pub fn random() -> std::io::Result<Self> {
        let mut bytes = [0; 8];
        rustix::rand::getrandom(&mut bytes, GetRandomFlags::empty())?;
        Ok(Self(u64::from_ne_bytes(bytes)))
    }
}

impl fmt::Display for RunId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:016x}", self.0)
    }
}

impl FromStr for RunId {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        u64::from_str_radix(text, 16).map(Self).map_err(|_| "expected 16 hexadecimal digits".into())
    }
}

/// One `--device NAME=INTERFACE`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct DeviceSpec {
    pub name: String,
    pub interface: String,
}

impl fmt::Display for DeviceSpec {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}={}", self.name, self.interface)
    }
}

impl FromStr for DeviceSpec {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (name, interface) =
            text.split_once('=').ok_or("expected NAME=INTERFACE, such as mlx5_0=eth0")?;
        Self::new(name.trim(), interface.trim())
    }
}

impl DeviceSpec {
    pub fn new(name: &str, interface: &str) -> Result<Self, String> {
        if interface.is_empty() || interface.len() > MAX_INTERFACE_LEN || interface.contains(',') {
            return Err(format!(
                "an interface's name is 1 to {MAX_INTERFACE_LEN} bytes, with no `,`"
            ));
        }
        Ok(Self { name: parse_name(name)?, interface: interface.to_owned() })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(variables: &[(&str, OsString)]) -> Result<Settings> {
        Settings::from_lookup(|wanted| {
            variables.iter().find(|(name, _)| *name == wanted).map(|(_, value)| value.clone())
        })
    }

    #[test]
    fn settings_survive_the_environment() {
        let settings = Settings {
            instance: Some("ci-7".into()),
            run: Some(RunId::random().unwrap()),
            outer_runs: vec![RunId(1), RunId(2)],
            audited: true,
            devices: parse_devices("mlx5_0=eth0.7,mlx5_1=lo").unwrap(),
            profile: DeviceProfile::Mlx5,
            sysfs: Some("/tmp/c".into()),
            quiet: true,
            link: LinkChoice::Udp,
            local: true,
            backtrace: true,
            no_fast_paths: true,
            faults: parse_faults("loss=1%@1.5s; ibv_reg_mr@2,process=1").unwrap(),
            chaos: Some("late,stall".parse().unwrap()),
            trace: Some("/tmp/d".into()),
            seed: Some(7),
            capture: Some("/tmp/a".into()),
            call_log: Some("/tmp/b".into()),
            cluster: Some("/tmp/e".into()),
            nodes: 3,
            node: Some(Node::FIRST),
            is_other_node: false,
            shared: Some("/tmp/f".into()),
            executable: Some("/opt/soft verbs".into()),
        };
        assert_eq!(read(&settings.to_env()).unwrap(), settings);
        assert_eq!(Settings::default().to_env(), []);
        assert_eq!(read(&[(DEVICES, "".into())]).unwrap(), Settings::default());
    }

    #[test]
    fn case_spaces_and_spare_separators_do_not_matter() {
        for (variable, loose, plain) in [
            (FAULTS, " ;Loss=1%; ;delay=2ms;", "loss=1%;delay=2ms"),
            (DEVICES, ",a = lo , b=eth0,", "a=lo,b=eth0"),
            (DEVICES, " , ", ""),
            (SEED, " 7\n", "7"),
            (INSTANCE, " ci ", "ci"),
            (LINK, " UDP ", "udp"),
            (PROFILE, " ", ""),
            (LOCAL, " Yes", "1"),
            (LOCAL, "False ", "0"),
            (QUIET, "OFF", ""),
        ] {
            let [loose, plain] = [loose, plain].map(|it| read(&[(variable, it.into())]).unwrap());
            assert_eq!(loose, plain);
        }
    }

    #[test]
    fn a_bad_value_is_named() {
        let too_long = format!("{}=lo", "n".repeat(64));
        for value in ["mlx5_0", "=lo", "a=", "../a=lo", &too_long] {
            let message = read(&[(DEVICES, value.into())]).unwrap_err().to_string();
            assert!(message.starts_with(&format!("{DEVICES}={value:?}")), "{message}");
        }
        assert!(read(&[(INSTANCE, "a/1".into())]).is_err());
    }
}
