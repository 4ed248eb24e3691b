//! Settings from environment variables. An empty one counts as not set.

use std::env::{self, VarError};
use std::fmt::Display;
use std::str::FromStr;
use std::time::Duration;

use rktmq_protocol::InvalidInput;
use serde::de::{DeserializeOwned, IntoDeserializer};

/// Text or a number.
pub fn value<T: FromStr<Err: Display>>(name: &str) -> Result<Option<T>, InvalidInput> {
    read(name, str::parse)
}

/// Yes or no.
pub fn switch(name: &str) -> Result<Option<bool>, InvalidInput> {
    read(name, |text| match text.to_lowercase().as_str() {
        "true" | "t" | "yes" | "y" | "on" | "1" => Ok(true),
        "false" | "f" | "no" | "n" | "off" | "0" => Ok(false),
        _ => Err("give true or false"),
    })
}

/// A time with its unit, such as `30s`.
pub fn duration(name: &str) -> Result<Option<Duration>, InvalidInput> {
    read(name, humantime_serde::re::humantime::parse_duration)
}

/// One of the words that a file may have for this setting.
pub fn choice<T: DeserializeOwned>(name: &str) -> Result<Option<T>, InvalidInput> {
    read::<T, serde::de::value::Error>(name, |text| T::deserialize(text.into_deserializer()))
}

fn read<T, E: Display>(
    name: &str,
    parse: impl FnOnce(&str) -> Result<T, E>,
) -> Result<Option<T>, InvalidInput> {
    match env::var(name) {
        Ok(text) if !text.is_empty() => {
            parse(&text).map(Some).map_err(|error| InvalidInput::new(name, error))
        }
        // This error's own text shows the value, which may be a secret.
        Err(VarError::NotUnicode(_)) => Err(InvalidInput::new(name, "it is not UTF-8")),
        _ => Ok(None),
    }
}
