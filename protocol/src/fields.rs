//! The string map in a frame's header.

use std::borrow::Cow;
use std::fmt;

use serde::de::{DeserializeSeed, MapAccess, Visitor};
use serde::{Deserialize, Deserializer};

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
        let mut start: usize = 0;
        let mut found: Option<(usize, usize)> = None;
        // The last value counts, as it does on servers.
        for &(name_end, end) in &self.ends {
            if self.text.as_bytes()[start..name_end] == *name.as_bytes() {
                found = Some((name_end, end));
            }
            start = end;
        }
        found.map(|(start, end)| &self.text[start..end])
    }

    /// Replaces or adds a value; an empty one removes it.
    pub fn set(&mut self, name: &str, value: &str) {
        if self.get(name).is_some() {
            let mut others = Self::default();
            for (other, value) in self.iter().filter(|field| field.0 != name) {
                others.push(other, value);
            }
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

    pub(crate) fn clear(&mut self) {
        self.text.clear();
        self.ends.clear();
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
            for (_, (name, value)) in self.iter().enumerate().filter(is_last) {
                kept.push(name, value);
            }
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

/// More than any request has. Without a limit, the index could outgrow the frame many times.
pub(crate) const MAX_FIELDS: usize = 128;

/// A JSON string, which is borrowed unless it has escapes.
#[derive(Deserialize)]
pub(crate) struct Text<'a>(#[serde(borrow)] pub(crate) Cow<'a, str>);

/// Adds the entries of a JSON object, or none for a null.
impl<'de> DeserializeSeed<'de> for &mut Fields {
    type Value = ();

    fn deserialize<D: Deserializer<'de>>(self, deserializer: D) -> Result<(), D::Error> {
        deserializer.deserialize_any(Entries(self))
    }
}

struct Entries<'a>(&'a mut Fields);

impl<'de> Visitor<'de> for Entries<'_> {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a map of strings")
    }

    fn visit_unit<E>(self) -> Result<(), E> {
        Ok(())
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<(), A::Error> {
        while let Some((name, value)) = map.next_entry::<Text, Option<Text>>()? {
            if self.0.len() == MAX_FIELDS {
                return Err(serde::de::Error::custom("too many fields"));
            }
            self.0.push(&name.0, value.as_ref().map_or("", |value| &value.0));
        }
        Ok(())
    }
}
