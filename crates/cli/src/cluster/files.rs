//! The few files that differ inside a cluster, and on each of its nodes.
//!
//! They are in a tmpfs that only the cluster's processes see, so they go when the last of those does.

use std::ffi::{CStr, OsString};
use std::fs::Permissions;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::{env, fs, io};

use anyhow::{Context, Result};
use control::Node;
use discovery::{node_files, sysfs};
use rustix::mount::{self, MountFlags, MountPropagationFlags};

use super::explain_refusal;

const CLASSES: &str = "/sys/class";
const SHARED_MEMORY: &str = "/dev/shm";
/// The C library asks this daemon first, and it would answer for the real host.
const NAME_CACHE: &str = "/var/run/nscd";

fn mount_new(kind: &str, place: &Path, options: &CStr) -> Result<()> {
    let flags = MountFlags::NOSUID | MountFlags::NODEV;
    let flags = if kind == "tmpfs" { flags } else { flags | MountFlags::NOEXEC };
    let mounted = mount::mount(kind, place, kind, flags, options).map_err(io::Error::from);
    mounted.map_err(explain_refusal).with_context(|| format!("cannot mount {}", place.display()))
}

/// Shows `source` at `place`, unless this machine has no such file.
fn cover(place: &str, source: &Path) -> Result<()> {
    if Path::new(place).exists() {
        mount::mount_bind(source, place).with_context(|| format!("cannot replace {place}"))?;
    }
    Ok(())
}

fn cover_with_text(place: &str, text: &str, folder: &Path) -> Result<()> {
    let source = folder.join(place.replace('/', "-"));
    fs::write(&source, text)?;
    fs::set_permissions(&source, Permissions::from_mode(0o644))?;
    cover(place, &source)
}

/// Nothing can be made in sysfs, so a tmpfs takes the place of `/sys/class`. It has the real classes
/// mounted in it, and a folder for each of ours.
fn make_room_for_devices(folder: &Path) -> Result<()> {
    let Ok(classes) = fs::read_dir(CLASSES) else { return Ok(()) };
    let draft = folder.join("class");
    fs::create_dir(&draft)?;
    mount_new("tmpfs", &draft, c"mode=755")?;
    for class in classes {
        let class = class?;
        if !class.file_name().as_encoded_bytes().starts_with(b"infiniband") {
            let place = draft.join(class.file_name());
            fs::create_dir(&place)?;
            mount::mount_bind_recursive(class.path(), place)?;
        }
    }
    sysfs::CLASSES.iter().try_for_each(|class| fs::create_dir(draft.join(class)))?;
    Ok(mount::mount_move(draft, CLASSES)?)
}

/// The agent fills these folders.
fn show_devices(root: &Path) -> Result<()> {
    // It is there only if the node has crashed.
    let _ = fs::remove_dir_all(root);
    for class in sysfs::CLASSES {
        let place = format!("{CLASSES}/{class}");
        let source = root.join(&place[1..]);
        fs::create_dir_all(&source)?;
        // `cover` would look at the place through the preloaded object, which waits for a broker.
        if Path::new(CLASSES).exists() {
            mount::mount_bind(source, &place).with_context(|| format!("cannot replace {place}"))?;
        }
    }
    Ok(())
}

pub fn prepare_cluster(folder: &Path, nodes: u8) -> Result<()> {
    let private = MountPropagationFlags::DOWNSTREAM | MountPropagationFlags::REC;
    mount::mount_change("/", private).map_err(|errno| explain_refusal(errno.into()))?;
    fs::create_dir_all(folder)?;
    // Only the cluster sees it, so its processes of any user may use it.
    mount_new("tmpfs", folder, c"mode=1777")?;

    make_room_for_devices(folder).with_context(|| format!("cannot replace {CLASSES}"))?;
    fs::create_dir(folder.join("bin"))?;
    fs::set_permissions(folder.join("bin"), Permissions::from_mode(0o755))?;
    for name in ["ssh", "softverbs"] {
        std::os::unix::fs::symlink(env::current_exe()?, folder.join("bin").join(name))?;
    }
    let real = String::from_utf8_lossy(&fs::read("/etc/hosts").unwrap_or_default()).into_owned();
    let names_a_node = |line: &str| line.split_whitespace().any(|it| Node::find(it, nodes).is_ok());
    let others = real.lines().filter(|line| !names_a_node(line)).map(|line| format!("{line}\n"));
    let ours = Node::all(nodes).map(|node| format!("{} {node}\n", node.address(0)));
    cover_with_text("/etc/hosts", &ours.chain(others).collect::<String>(), folder)?;
    // Without a name server, an unknown name fails at once.
    cover_with_text("/etc/resolv.conf", "", folder)?;
    match Path::new(NAME_CACHE).is_dir() {
        true => mount_new("tmpfs", Path::new(NAME_CACHE), c""),
        false => Ok(()),
    }
}

/// Our `PATH`, with the cluster's `ssh` first.
pub fn search_path(folder: &Path) -> Result<OsString> {
    let inherited = env::var_os("PATH").unwrap_or("/usr/local/bin:/usr/bin:/bin".into());
    Ok(env::join_paths([folder.join("bin")].into_iter().chain(env::split_paths(&inherited)))?)
}

pub fn of_node(cluster: &Path, node: Node) -> PathBuf {
    cluster.join(format!("files-{node}"))
}

/// Programs name their files in /tmp by their pid, and all nodes of all clusters share that folder.
fn start_pids_at_random() -> Result<()> {
    let most: u32 = fs::read_to_string("/proc/sys/kernel/pid_max")?.trim().parse()?;
    // The file is missing from a kernel that was built without checkpointing.
    let _ = fs::write("/proc/sys/kernel/ns_last_pid", fastrand::u32(1..most).to_string());
    Ok(())
}

/// Changes all that makes middleware take two processes for neighbours.
pub fn prepare_node(cluster: &Path, node: Node) -> Result<()> {
    let folder = &of_node(cluster, node);
    fs::create_dir_all(folder.join("sys"))?;
    rustix::system::sethostname(node.to_string().as_bytes())?;
    mount_new("proc", Path::new("/proc"), c"")?;
    start_pids_at_random()?;
    // A new sysfs shows this node's interfaces. Over all of /sys, it would hide the cgroups.
    mount_new("sysfs", &folder.join("sys"), c"")?;
    for part in ["/sys/class/net", "/sys/devices/virtual/net"] {
        cover(part, &folder.join(&part[1..]))?;
    }
    show_devices(&node_files::root(cluster, node))?;
    let boot_id = fs::read_to_string("/proc/sys/kernel/random/uuid")?;
    cover_with_text("/proc/sys/kernel/random/boot_id", &boot_id, folder)?;
    cover_with_text("/etc/machine-id", &format!("{:032x}\n", node.number()), folder)?;
    cover_with_text("/etc/hostname", &format!("{node}\n"), folder)?;

    // What a crashed node leaves there must not be found after its start.
    let places = [cluster.to_owned(), env::temp_dir(), env::current_dir().unwrap_or_default()];
    let holds_our_files = places.iter().any(|place| place.starts_with(SHARED_MEMORY));
    match Path::new(SHARED_MEMORY).is_dir() && !holds_our_files {
        true => mount_new("tmpfs", Path::new(SHARED_MEMORY), c"mode=1777"),
        false => Ok(()),
    }
}
