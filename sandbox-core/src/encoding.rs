//! Lets serde carry paths and arguments that are not UTF-8.
//!
//! In a format for people, such as JSON, one that is UTF-8 is plain text.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsString;
use std::path::PathBuf;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Deserializer, Serialize, Serializer};

/// A path or an argument, as it is encoded.
#[derive(Debug)]
pub struct Encoded(OsString);

impl Serialize for Encoded {
    fn serialize<S: Serializer>(&self, out: S) -> Result<S::Ok, S::Error> {
        match self.0.to_str() {
            Some(text) if out.is_human_readable() => text.serialize(out),
            _ => self.0.serialize(out),
        }
    }
}

impl<'de> Deserialize<'de> for Encoded {
    fn deserialize<D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        #[derive(Deserialize)]
        #[serde(untagged)]
        enum Readable {
            Text(String),
            Raw(OsString),
        }
        if !input.is_human_readable() {
            return OsString::deserialize(input).map(Self);
        }
        Ok(match Readable::deserialize(input)? {
            Readable::Text(text) => Self(text.into()),
            Readable::Raw(raw) => Self(raw),
        })
    }
}

/// A value that is, or holds, paths or arguments.
pub trait Encode {
    /// The value with each of those replaced.
    type Form: Serialize + DeserializeOwned;

    /// Converts to the form that serde can carry.
    fn encode(&self) -> Self::Form;

    /// Converts back.
    fn decode(form: Self::Form) -> Self;
}

impl Encode for OsString {
    type Form = Encoded;

    fn encode(&self) -> Encoded {
        Encoded(self.clone())
    }

    fn decode(form: Encoded) -> Self {
        form.0
    }
}

impl Encode for PathBuf {
    type Form = Encoded;

    fn encode(&self) -> Encoded {
        Encoded(self.into())
    }

    fn decode(form: Encoded) -> Self {
        form.0.into()
    }
}

impl<T: Serialize + DeserializeOwned + Clone> Encode for (PathBuf, T) {
    type Form = (Encoded, T);

    fn encode(&self) -> Self::Form {
        (self.0.encode(), self.1.clone())
    }

    fn decode(form: Self::Form) -> Self {
        (PathBuf::decode(form.0), form.1)
    }
}

impl<T: Encode> Encode for Option<T> {
    type Form = Option<T::Form>;

    fn encode(&self) -> Self::Form {
        self.as_ref().map(T::encode)
    }

    fn decode(form: Self::Form) -> Self {
        form.map(T::decode)
    }
}

impl<T: Encode> Encode for Vec<T> {
    type Form = Vec<T::Form>;

    fn encode(&self) -> Self::Form {
        self.iter().map(T::encode).collect()
    }

    fn decode(form: Self::Form) -> Self {
        form.into_iter().map(T::decode).collect()
    }
}

impl<T: Encode + Ord> Encode for BTreeSet<T> {
    type Form = Vec<T::Form>;

    fn encode(&self) -> Self::Form {
        self.iter().map(T::encode).collect()
    }

    fn decode(form: Self::Form) -> Self {
        form.into_iter().map(T::decode).collect()
    }
}

impl<K: Encode + Ord, V: Encode> Encode for BTreeMap<K, V> {
    type Form = Vec<(K::Form, V::Form)>;

    fn encode(&self) -> Self::Form {
        self.iter().map(|(key, value)| (key.encode(), value.encode())).collect()
    }

    fn decode(form: Self::Form) -> Self {
        form.into_iter().map(|(key, value)| (K::decode(key), V::decode(value))).collect()
    }
}

/// Serializes a field that is marked `#[serde(with = "encoding")]`.
pub fn serialize<T: Encode, S: Serializer>(value: &T, out: S) -> Result<S::Ok, S::Error> {
    value.encode().serialize(out)
}

/// Deserializes such a field.
pub fn deserialize<'de, T: Encode, D: Deserializer<'de>>(input: D) -> Result<T, D::Error> {
    T::Form::deserialize(input).map(T::decode)
}

#[cfg(all(test, unix))]
mod tests {
    use std::os::unix::ffi::OsStringExt;

    use super::*;
    use crate::{Change, ChangeKind, FileType};

    #[test]
    fn a_path_is_text_in_json_and_survives_even_if_it_is_not_utf_8() {
        let change = |path: &[u8]| {
            Change::new(OsString::from_vec(path.into()), ChangeKind::Added, FileType::File)
        };
        assert_eq!(serde_json::to_value(change(b"a/b")).unwrap()["path"], "a/b");
        for change in [change(b"a/b"), change(b"a\xff")] {
            let text = serde_json::to_string(&change).unwrap();
            assert_eq!(serde_json::from_str::<Change>(&text).unwrap(), change);
        }
    }
}
