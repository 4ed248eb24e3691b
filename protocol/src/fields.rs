//! The string map in a frame's header.

use std::borrow::Cow;
use std::fmt;

use serde::de::{MapAccess, Visitor};
use serde::{Deserialize, Deserializer, Serialize, Serializer};

/// A frame's named values (`extFields`), in the order they were set.
///
/// An empty value is the same as none: servers read it as null, and would sign it as `"null"`.
#[derive(Clone, Default, PartialEq, Eq)]
pub struct Fields {
    /// Names and values end to end, so that a header costs two allocations.
    text: String,
    /// Where each name and each value ends.
    ends: Vec<(usize, usize)>,
}

impl Fields {
    /// The value under `name`.
    pub fn get(&self, name: &str) -> Option<&str> {
        self.iter().find(|field| field.0 == name).map(|field| field.1)
    }

    /// Replaces or adds a value; an empty one removes it.
    pub fn set(&mut self, name: &str, value: &str) {
        if self.get(name).is_some() {
            let mut others = Self::default();
            self.iter().filter(|field| field.0 != name).for_each(|(n, v)| others.push(n, v));
            *self = others;
        }
        self.push(name, value);
    }

    /// Every name with its value.
    pub fn iter(&self) -> impl Iterator<Item = (&str, &str)> {
        let mut start = 0;
        self.ends.iter().map(move |&(name_end, end)| {
            let field = (&self.text[start..name_end], &self.text[name_end..end]);
            start = end;
            field
        })
    }

    /// Whether there are no fields.
    pub fn is_empty(&self) -> bool {
        self.ends.is_empty()
    }

    pub(crate) fn reserve(&mut self, bytes: usize) {
        self.text.reserve(bytes);
        self.ends.reserve(16);
    }

    /// Adds a name that is not there yet.
    pub(crate) fn push(&mut self, name: &str, value: &str) {
        if !value.is_empty() {
            self.text.push_str(name);
            let name_end = self.text.len();
            self.text.push_str(value);
            self.ends.push((name_end, self.text.len()));
        }
    }

    /// Keeps the last value of each name. Java writes the fields of a signed binary header twice.
    pub(crate) fn drop_repeats(&mut self) {
        let is_last = |(index, (name, _)): &(usize, (&str, &str))| {
            self.iter().skip(index + 1).all(|later| later.0 != *name)
        };
        if !self.iter().enumerate().all(|field| is_last(&field)) {
            let mut kept = Self::default();
            self.iter().enumerate().filter(is_last).for_each(|(_, (n, v))| kept.push(n, v));
            *self = kept;
        }
    }

    pub(crate) fn len(&self) -> usize {
        self.ends.len()
    }
}

/// Leaves out what would let a reader of logs act as the sender.
impl fmt::Debug for Fields {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let shown = self.iter().map(|(name, value)| match name {
            "SecurityToken" | "Signature" => (name, "<hidden>"),
            _ => (name, value),
        });
        f.debug_map().entries(shown).finish()
    }
}

impl Serialize for Fields {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_map(self.iter())
    }
}

impl<'de> Deserialize<'de> for Fields {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_map(FieldsVisitor)
    }
}

/// More than any request has. Without a limit, the index could outgrow the frame many times.
pub(crate) const MAX_FIELDS: usize = 128;

struct FieldsVisitor;

#[derive(Deserialize)]
struct Text<'a>(#[serde(borrow)] Cow<'a, str>);

impl<'de> Visitor<'de> for FieldsVisitor {
    type Value = Fields;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a map of strings")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<Fields, A::Error> {
        let mut fields = Fields::default();
        fields.reserve(256);
        while let Some((name, value)) = map.next_entry::<Text, Option<Text>>()? {
            if fields.len() == MAX_FIELDS {
                return Err(serde::de::Error::custom("too many fields"));
            }
            fields.push(&name.0, value.as_ref().map_or("", |value| &value.0));
        }
        fields.drop_repeats();
        Ok(fields)
    }
}
