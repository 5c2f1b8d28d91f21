//! The ways in which harnesses turn a directory into one file name. All of them collide, so a
//! slug says where a conversation belongs but never whose it is.

use camino::{Utf8Path, Utf8PathBuf};
use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum SlugEncoding {
    /// Each UTF-16 unit that is not a letter or digit becomes `-`; a long name ends in a hash.
    Alphanumeric,
    /// Separators become `-`, in a path that is relative to the home or the temporary directory.
    HomeRelative,
}

/// The resolved directories that a slug can depend on.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Slugs {
    pub home: Utf8PathBuf,
    pub temp: Utf8PathBuf,
}

const LONGEST_PLAIN_SLUG: usize = 200;

impl Slugs {
    pub fn encode(&self, encoding: SlugEncoding, resolved: &Utf8Path) -> String {
        match encoding {
            SlugEncoding::Alphanumeric => alphanumeric(resolved.as_str()),
            SlugEncoding::HomeRelative => self.home_relative(resolved),
        }
    }

    fn home_relative(&self, path: &Utf8Path) -> String {
        let dashed = |path: &str| path.replace(['/', '\\', ':'], "-");
        match (path.strip_prefix(&self.home), path.strip_prefix(&self.temp)) {
            (Ok(rest), _) => format!("-{}", dashed(rest.as_str())),
            (_, Ok(rest)) if rest == "" => "-tmp".to_owned(),
            (_, Ok(rest)) => format!("-tmp-{}", dashed(rest.as_str())),
            _ => format!("--{}--", dashed(path.as_str().trim_start_matches('/'))),
        }
    }
}

fn alphanumeric(path: &str) -> String {
    let plain = |unit: u16| u8::try_from(unit).ok().filter(u8::is_ascii_alphanumeric);
    let slug: String =
        path.encode_utf16().map(|unit| plain(unit).unwrap_or(b'-') as char).collect();
    if slug.len() <= LONGEST_PLAIN_SLUG {
        return slug;
    }
    let step = |hash: i32, unit: u16| hash.wrapping_mul(31).wrapping_add(unit.into());
    let hash = path.encode_utf16().fold(0, step).unsigned_abs();
    let quotients = std::iter::successors(Some(hash), |rest| (*rest >= 36).then_some(rest / 36));
    let digits: Vec<char> = quotients.filter_map(|rest| char::from_digit(rest % 36, 36)).collect();
    format!("{}-{}", &slug[..LONGEST_PLAIN_SLUG], String::from_iter(digits.iter().rev()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_utf16_unit_becomes_one_dash() {
        assert_eq!(alphanumeric("/a b/é😀.x"), "-a-b-----x");
    }

    #[test]
    fn long_paths_with_one_start_get_different_slugs() {
        let long = |end: &str| alphanumeric(&format!("/{}/{end}", "d".repeat(220)));
        assert_ne!(long("a"), long("b"));
        assert_eq!(long("a")[..201], long("b")[..201]);
    }

    #[test]
    fn a_relative_slug_depends_on_the_home_and_the_temporary_directory() {
        let slugs = Slugs { home: "/home/u".into(), temp: "/tmp".into() };
        let encode = |path: &str| slugs.encode(SlugEncoding::HomeRelative, path.into());
        assert_eq!(encode("/home/u/src/a:b"), "-src-a-b");
        assert_eq!(encode("/tmp"), "-tmp");
        assert_eq!(encode("/tmp/x"), "-tmp-x");
        assert_eq!(encode("/srv/x"), "--srv-x--");
    }
}
