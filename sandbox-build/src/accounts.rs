//! Finds the ids behind `USER` and `--chown`, in an image's own account files.

use cofferdam_image::store::UnpackedImage;

pub(crate) type Owner = (u32, u32);

/// Takes `USER` or `USER:GROUP`, each a name or an id. A name alone has its own group, and so has a listed id.
pub(crate) fn owner(image: &UnpackedImage, named: &str) -> Result<Owner, String> {
    let (user, group) = named.split_once(':').unwrap_or((named, ""));
    let (uid, own_group) = match (entry(image, "/etc/passwd", user), user.parse()) {
        (Some((uid, gid)), _) => (uid, gid.unwrap_or(uid)),
        (None, Ok(uid)) => (uid, uid),
        (None, Err(_)) if ["", "root"].contains(&user) => (0, 0),
        (None, Err(_)) => return Err(format!("the image has no user named {user}")),
    };
    let gid = match (group.parse(), entry(image, "/etc/group", group)) {
        (Ok(gid), _) | (_, Some((gid, _))) => gid,
        _ if group.is_empty() => own_group,
        _ if group == "root" => 0,
        _ => return Err(format!("the image has no group named {group}")),
    };
    Ok((uid, gid))
}

/// The third and the fourth field of the line for a name or an id.
fn entry(image: &UnpackedImage, file: &str, named: &str) -> Option<(u32, Option<u32>)> {
    image.read_text(file).lines().find_map(|line| {
        let [name, _, id, next, ..] = line.split(':').collect::<Vec<_>>()[..] else { return None };
        if name != named && id != named {
            return None;
        }
        Some((id.parse().ok()?, next.parse().ok()))
    })
}
