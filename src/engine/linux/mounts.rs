//! What a layout needs before any engine can mount it as written.

use std::fs;

use anyhow::{Context, Result};
use camino::{Utf8Path, Utf8PathBuf};

use crate::engine::etc::create_parent;
use crate::engine::layout::Layout;

/// Creates the mount points that lie in a directory of agbox's own, which the box gets read-only.
pub fn create_mount_points(layout: &Layout, generated: &Utf8Path) -> Result<()> {
    for mount in layout.binds() {
        let Some((outer, point)) = layout.beneath(&mount.target) else { continue };
        if outer.source != generated || point.symlink_metadata().is_ok() {
            continue;
        }
        let created = match mount.source.is_dir() {
            true => fs::create_dir_all(&point),
            false => create_parent(&point).and_then(|()| fs::write(&point, "")),
        };
        created.with_context(|| format!("cannot create {point}"))?;
    }
    Ok(())
}

/// A read-only bind leaves the file systems mounted beneath its source writable, so each of those
/// gets a read-only bind of its own.
pub fn protect_submounts(layout: &mut Layout) -> Result<()> {
    let table = fs::read("/proc/self/mounts").context("cannot read /proc/self/mounts")?;
    add_submounts(layout, &writable_mount_points(&String::from_utf8_lossy(&table)), |source| {
        source.canonicalize_utf8().ok()
    });
    Ok(())
}

fn add_submounts(
    layout: &mut Layout,
    points: &[Utf8PathBuf],
    resolve: impl Fn(&Utf8Path) -> Option<Utf8PathBuf>,
) {
    let mut found = Vec::new();
    for mount in layout.binds().filter(|mount| !mount.writable) {
        let Some(source) = resolve(&mount.source) else { continue };
        for point in points {
            let Ok(rest) = point.strip_prefix(&source) else { continue };
            let target = mount.target.join(rest);
            let shown = layout.beneath(&target).is_some_and(|(outer, _)| outer == mount)
                && !layout.has(&target);
            // What the user cannot reach on the host, the box cannot reach either.
            if shown && resolve(point).is_some() {
                found.push((point.clone(), target));
            }
        }
    }
    found.into_iter().for_each(|(source, target)| layout.add_read_only(source, target));
}

fn writable_mount_points(table: &str) -> Vec<Utf8PathBuf> {
    let points = table.lines().filter_map(|line| {
        let fields: Vec<_> = line.split(' ').collect();
        let escapes = [("\\040", " "), ("\\011", "\t"), ("\\012", "\n"), ("\\134", "\\")];
        let point = (*fields.get(1)?).to_owned();
        let point = escapes.iter().fold(point, |text, (code, plain)| text.replace(code, plain));
        fields.get(3)?.starts_with("rw").then(|| point.into())
    });
    points.collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::engine::Mount;

    #[test]
    fn file_systems_beneath_a_read_only_mount_are_read_only_unless_covered() {
        let table = "a /opt ext4 rw 0 0\nb /opt/a\\040b ext4 rw 0 0\nc /opt/cd iso9660 ro 0 0\n\
                     d /opt/shop ext4 rw 0 0\ne /opt/shop/data ext4 rw 0 0\nf /srv ext4 rw 0 0\n";
        let mut layout = Layout::default();
        layout.add_read_only("/opt", "/opt");
        layout.add(Mount {
            source: "/opt/shop".into(),
            target: "/opt/shop".into(),
            writable: true,
        });
        add_submounts(&mut layout, &writable_mount_points(table), |path| Some(path.to_owned()));
        let mounts: Vec<_> = layout.binds().map(|m| (m.target.as_str(), m.writable)).collect();
        assert_eq!(mounts, [("/opt", false), ("/opt/a b", false), ("/opt/shop", true)]);
    }
}
