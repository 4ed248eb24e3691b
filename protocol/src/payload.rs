//! What ties a Rust type to a frame.

use std::borrow::Cow;

use crate::error::quoted;
use crate::{DecodeError, Fields, Frame, RequestCode};

/// A typed view of a frame's fields or body.
pub trait Payload: Sized {
    /// Puts this value into a new frame.
    fn write(&self, frame: &mut Frame);

    /// Takes the value from a frame, ignoring fields that it does not know.
    fn read(frame: &Frame) -> Result<Self, DecodeError>;
}

/// A request: its payload, its code and what a success carries.
pub trait Request: Payload {
    /// The payload of a successful response.
    type Response: Payload;

    /// The code to send this under.
    fn code(&self) -> RequestCode;

    /// Gives each topic and group that the request names to `rename`, which may change it.
    /// A client puts its namespace on them in this way.
    fn rename(&mut self, rename: &dyn Fn(&mut String)) {
        let _ = rename;
    }
}

impl Payload for () {
    fn write(&self, _: &mut Frame) {}

    fn read(_: &Frame) -> Result<Self, DecodeError> {
        Ok(())
    }
}

/// A value that travels as one field.
pub(crate) trait Field: Sized {
    /// Gives the value as text to `visit`, unless it is absent or empty.
    fn visit(&self, name: &str, visit: &mut impl FnMut(&str, &str));

    fn put(&self, name: &str, fields: &mut Fields) {
        self.visit(name, &mut |name, value| fields.push(name, value));
    }

    fn parse(text: &str) -> Option<Self>;

    /// What stands for a field that is not there, if that is allowed.
    fn absent() -> Option<Self> {
        None
    }

    fn take(name: &str, fields: &Fields) -> Result<Self, DecodeError> {
        match fields.get(name) {
            Some(text) => Self::parse(text).ok_or_else(|| {
                DecodeError::new(format_args!("field {name} has the bad value {}", quoted(text)))
            }),
            None => Self::absent()
                .ok_or_else(|| DecodeError::new(format_args!("field {name} is missing"))),
        }
    }
}

impl Field for String {
    fn visit(&self, name: &str, visit: &mut impl FnMut(&str, &str)) {
        if !self.is_empty() {
            visit(name, self);
        }
    }

    fn parse(text: &str) -> Option<Self> {
        Some(text.to_owned())
    }
}

impl Field for Cow<'_, str> {
    fn visit(&self, name: &str, visit: &mut impl FnMut(&str, &str)) {
        if !self.is_empty() {
            visit(name, self);
        }
    }

    fn parse(text: &str) -> Option<Self> {
        Some(text.to_owned().into())
    }
}

impl Field for bool {
    fn visit(&self, name: &str, visit: &mut impl FnMut(&str, &str)) {
        visit(name, if *self { "true" } else { "false" });
    }

    fn parse(text: &str) -> Option<Self> {
        Some(text.eq_ignore_ascii_case("true"))
    }

    fn absent() -> Option<Self> {
        Some(false)
    }
}

impl<T: Field> Field for Option<T> {
    fn visit(&self, name: &str, visit: &mut impl FnMut(&str, &str)) {
        if let Some(value) = self {
            value.visit(name, visit);
        }
    }

    fn parse(text: &str) -> Option<Self> {
        T::parse(text).map(Some)
    }

    fn absent() -> Option<Self> {
        Some(None)
    }
}

macro_rules! integer_fields {
    ($($int:ty),*) => {$(
        impl Field for $int {
            fn visit(&self, name: &str, visit: &mut impl FnMut(&str, &str)) {
                visit(name, itoa::Buffer::new().format(*self));
            }

            fn parse(text: &str) -> Option<Self> {
                text.parse().ok()
            }
        }
    )*};
}

integer_fields!(i32, u32, i64);

/// A field that holds a topic or a group.
pub(crate) trait NameField {
    fn name(&mut self, rename: &dyn Fn(&mut String));
}

impl NameField for String {
    fn name(&mut self, rename: &dyn Fn(&mut String)) {
        rename(self);
    }
}

impl NameField for Option<String> {
    fn name(&mut self, rename: &dyn Fn(&mut String)) {
        if let Some(name) = self {
            rename(name);
        }
    }
}

/// Declares structs whose members are a frame's fields, each with its name on the wire.
/// `: CODE -> Response` makes one a [`Request`], and `name` after a member says that it holds a
/// topic or a group.
macro_rules! headers {
    (@request $name:ident; $($names:tt)*) => {};
    (@request $name:ident $code:ident $response:ty; $($field:ident $marker:ident)*) => {
        impl $crate::Request for $name {
            type Response = $response;

            fn code(&self) -> $crate::RequestCode {
                $crate::RequestCode::$code
            }

            fn rename(&mut self, _rename: &dyn Fn(&mut String)) {
                $($crate::payload::NameField::$marker(&mut self.$field, _rename);)*
            }
        }
    };
    ($(
        $(#[$doc:meta])*
        $name:ident $(: $code:ident -> $response:ty)? {
            $($(#[$field_doc:meta])* $field:ident: $type:ty = $wire:literal $($marker:ident)?,)*
        }
    )*) => {$(
        $(#[$doc])*
        #[derive(Clone, Debug, Default, PartialEq, Eq)]
        pub struct $name {
            $($(#[$field_doc])* #[doc = concat!("(`", $wire, "`)")] pub $field: $type,)*
        }

        impl $crate::Payload for $name {
            fn write(&self, _frame: &mut $crate::Frame) {
                $($crate::payload::Field::put(&self.$field, $wire, &mut _frame.fields);)*
            }

            fn read(_frame: &$crate::Frame) -> Result<Self, $crate::DecodeError> {
                Ok(Self { $($field: $crate::payload::Field::take($wire, &_frame.fields)?,)* })
            }
        }

        $crate::payload::headers!(@request $name $($code $response)?; $($($field $marker)?)*);
    )*};
}

pub(crate) use headers;
