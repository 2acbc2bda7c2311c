//! Netlink's framing: a message is a header, a fixed part, and attributes that may nest.

const HEADER_SIZE: usize = 16;
const ATTRIBUTE_HEADER_SIZE: usize = 4;
const ALIGNMENT: usize = 4;
const NESTED: u16 = 0x8000;

const REQUEST: u16 = 0x1;
/// Asks for every object of a kind.
pub const DUMP: u16 = 0x300;
/// Makes the object, after the others of its kind.
pub const CREATE: u16 = 0x400 | 0x800;

pub struct Message {
    kind: u16,
    flags: u16,
    body: Vec<u8>,
}

impl Message {
    pub fn new(kind: u16, flags: u16, fixed: &[u8], attributes: Attributes) -> Self {
        Self { kind, flags, body: [fixed, &attributes.0].concat() }
    }

    pub(super) fn encode(&self) -> Vec<u8> {
        let length = u32::try_from(HEADER_SIZE + self.body.len()).expect("a message is small");
        let (kind, flags) = (self.kind.to_ne_bytes(), (REQUEST | self.flags).to_ne_bytes());
        let sequence_and_port = [0; 8];
        [&length.to_ne_bytes()[..], &kind, &flags, &sequence_and_port, &self.body].concat()
    }
}

/// A list of attributes. Integers are big-endian, as netfilter wants them.
#[derive(Clone, Default)]
pub struct Attributes(Vec<u8>);

impl Attributes {
    pub fn new() -> Self {
        Self::default()
    }

    pub fn bytes(mut self, kind: u16, value: &[u8]) -> Self {
        let length = u16::try_from(ATTRIBUTE_HEADER_SIZE + value.len());
        self.0.extend(length.expect("an attribute is small").to_ne_bytes());
        self.0.extend(kind.to_ne_bytes());
        self.0.extend(value);
        self.0.resize(self.0.len().next_multiple_of(ALIGNMENT), 0);
        self
    }

    pub fn text(self, kind: u16, value: &str) -> Self {
        self.bytes(kind, &[value.as_bytes(), &[0]].concat())
    }

    pub fn u32(self, kind: u16, value: u32) -> Self {
        self.bytes(kind, &value.to_be_bytes())
    }

    pub fn u64(self, kind: u16, value: u64) -> Self {
        self.bytes(kind, &value.to_be_bytes())
    }

    pub fn nest(self, kind: u16, inner: Self) -> Self {
        self.bytes(kind | NESTED, &inner.0)
    }

    /// A nested list whose items all have the kind 1.
    pub fn list(self, kind: u16, items: impl IntoIterator<Item = Self>) -> Self {
        self.nest(kind, items.into_iter().fold(Self::new(), |list, item| list.nest(1, item)))
    }
}

impl From<&[u8]> for Attributes {
    fn from(encoded: &[u8]) -> Self {
        Self(encoded.into())
    }
}

/// The kind and body of each message in a datagram.
pub(super) fn split(mut datagram: &[u8]) -> impl Iterator<Item = (u16, &[u8])> {
    std::iter::from_fn(move || {
        let &[a, b, c, d, kind_0, kind_1] = datagram.first_chunk()?;
        let length = u32::from_ne_bytes([a, b, c, d]) as usize;
        let body = datagram.get(HEADER_SIZE..length)?;
        datagram = datagram.get(length.next_multiple_of(ALIGNMENT)..).unwrap_or_default();
        Some((u16::from_ne_bytes([kind_0, kind_1]), body))
    })
}

/// The value that `path` leads to through nested attributes.
pub fn find<'a>(mut attributes: &'a [u8], path: &[u16]) -> Option<&'a [u8]> {
    let Some((&wanted, path)) = path.split_first() else { return Some(attributes) };
    loop {
        let &[length_0, length_1, kind_0, kind_1] = attributes.first_chunk()?;
        let length = usize::from(u16::from_ne_bytes([length_0, length_1]));
        let value = attributes.get(ATTRIBUTE_HEADER_SIZE..length)?;
        if u16::from_ne_bytes([kind_0, kind_1]) & !NESTED == wanted {
            return find(value, path);
        }
        attributes = attributes.get(length.next_multiple_of(ALIGNMENT)..)?;
    }
}
