//! Names the service that a cgroup belongs to, leaving out what changes from one start to the next.

/// So many hexadecimal digits are a container's id, which tools shorten to the second number.
const CONTAINER_ID: (usize, usize) = (64, 12);

/// The innermost container or systemd unit, or else the top of the path.
pub fn of_cgroup(path: &str) -> String {
    let parts = || path.split('/').filter(|part| !part.is_empty());
    let container = |part: &str| {
        let id = part.split(['-', '.', ':']).find(|word| word.len() == CONTAINER_ID.0)?;
        id.bytes()
            .all(|letter| letter.is_ascii_hexdigit())
            .then(|| format!("container-{}", &id[..CONTAINER_ID.1]))
    };
    let unit = |part: &str| match part.rsplit_once('.')? {
        (name, "service") => Some(
            name.split_once('@').map_or(part.into(), |halves| format!("{}@.service", halves.0)),
        ),
        (name, "scope") => Some(format!("{}.scope", name.split('-').next()?)),
        _ => None,
    };
    let named = parts().rev().find_map(|part| container(part).or_else(|| unit(part)));
    named.unwrap_or_else(|| parts().next().unwrap_or("/").into())
}

#[cfg(test)]
mod tests {
    #[test]
    fn instances_and_ids_are_left_out() {
        let id = "0123456789abcdef".repeat(4);
        for (path, service) in [
            ("/system.slice/nginx.service/workers", "nginx.service"),
            ("/system.slice/system-getty.slice/getty@tty1.service", "getty@.service"),
            ("/user.slice/user-1000.slice/session-42.scope", "session.scope"),
            (&format!("/system.slice/docker-{id}.scope"), "container-0123456789ab"),
            (&format!("/kubepods/burstable/pod1/{id}"), "container-0123456789ab"),
            ("/batch/job7", "batch"),
            ("/", "/"),
        ] {
            assert_eq!(super::of_cgroup(path), service);
        }
    }
}
