//! POSIX ACLs, as the text that GNU tar and bsdtar write and as the xattr that Linux reads.

const VERSION: [u8; 4] = 2u32.to_le_bytes();
const NO_ID: u32 = u32::MAX;

// The tags, in the order in which Linux wants the rules.
const OWNER: u16 = 0x01;
const USER: u16 = 0x02;
const OWNING_GROUP: u16 = 0x04;
const GROUP: u16 = 0x08;
const MASK: u16 = 0x10;
const OTHER: u16 = 0x20;

/// A list of rules that Linux accepts.
pub struct Acl(Vec<Rule>);

#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Rule {
    tag: u16,
    id: u32,
    permissions: u16,
}

impl Acl {
    /// Parses rules such as `user:app:r-x:1200`, between commas or newlines. Also says whether it
    /// has left out rules for names with no ID.
    pub fn from_text(text: &[u8]) -> Option<(Self, bool)> {
        let text = String::from_utf8_lossy(text);
        let lines = text.lines().map(|line| line.split_once('#').map_or(line, |(rule, _)| rule));
        let rules = lines.flat_map(|line| line.split(',')).map(str::trim);
        let rules: Vec<_> =
            rules.filter(|rule| !rule.is_empty()).map(Rule::from_text).collect::<Option<_>>()?;
        let (mut rules, nameless): (Vec<_>, Vec<_>) = rules.into_iter().partition(Rule::is_valid);
        rules.sort();
        Some((Self::checked(rules)?, !nameless.is_empty()))
    }

    pub fn from_xattr(value: &[u8]) -> Option<Self> {
        let (rules, []) = value.strip_prefix(&VERSION)?.as_chunks() else { return None };
        let rules = rules.iter().map(|&[t0, t1, p0, p1, i0, i1, i2, i3]| Rule {
            tag: u16::from_le_bytes([t0, t1]),
            permissions: u16::from_le_bytes([p0, p1]),
            id: u32::from_le_bytes([i0, i1, i2, i3]),
        });
        Self::checked(rules.collect())
    }

    pub fn to_xattr(&self) -> Vec<u8> {
        let mut value = VERSION.to_vec();
        for rule in &self.0 {
            value.extend(rule.tag.to_le_bytes());
            value.extend(rule.permissions.to_le_bytes());
            value.extend(rule.id.to_le_bytes());
        }
        value
    }

    /// The nine bits of the mode that go with this ACL. Linux shows the mask as the group's, and
    /// bsdtar's header does not.
    pub fn permissions(&self) -> u16 {
        let of = |tag| self.0.iter().find(|rule| rule.tag == tag).map(|rule| rule.permissions);
        let classes = [of(OWNER), of(MASK).or(of(OWNING_GROUP)), of(OTHER)];
        classes.into_iter().fold(0, |mode, bits| mode << 3 | bits.unwrap_or(0))
    }

    pub fn says_more_than_a_mode(&self) -> bool {
        self.0.iter().any(|rule| rule.tag == MASK)
    }

    fn checked(rules: Vec<Rule>) -> Option<Self> {
        let count = |tag| rules.iter().filter(|rule| rule.tag == tag).count();
        let named = count(USER) + count(GROUP);
        let valid = rules.is_sorted_by_key(|rule| rule.tag)
            && [OWNER, OWNING_GROUP, OTHER].map(count) == [1, 1, 1]
            && (usize::from(named > 0)..=1).contains(&count(MASK))
            && rules.len() == 3 + named + count(MASK)
            && rules.iter().all(Rule::is_valid);
        valid.then_some(Self(rules))
    }
}

impl Rule {
    fn from_text(text: &str) -> Option<Self> {
        let fields: Vec<_> = text.split(':').collect();
        let (class, name, letters, id) = match fields[..] {
            [class, letters] => (class, "", letters, ""),
            // A name means nothing without the passwd file of the machine that made the tar.
            [class, "root", letters] => (class, "root", letters, "0"),
            [class, name, letters] => (class, name, letters, name),
            [class, name, letters, id] => (class, name, letters, id),
            _ => return None,
        };
        let (tag, id) = match (class, name) {
            ("user" | "u", "") => (OWNER, NO_ID),
            ("user" | "u", _) => (USER, id.parse().unwrap_or(NO_ID)),
            ("group" | "g", "") => (OWNING_GROUP, NO_ID),
            ("group" | "g", _) => (GROUP, id.parse().unwrap_or(NO_ID)),
            ("mask" | "m", "") => (MASK, NO_ID),
            ("other" | "o", "") => (OTHER, NO_ID),
            _ => return None,
        };
        let permissions = letters.bytes().try_fold(0, |bits, letter| match letter {
            b'r' => Some(bits | 4),
            b'w' => Some(bits | 2),
            b'x' => Some(bits | 1),
            b'-' => Some(bits),
            _ => None,
        })?;
        Some(Self { tag, id, permissions })
    }

    fn is_valid(&self) -> bool {
        self.permissions <= 7 && (self.id != NO_ID || !matches!(self.tag, USER | GROUP))
    }
}
