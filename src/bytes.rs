//! Byte counts as people type and read them.

use std::fmt;
use std::str::FromStr;

use crate::Error;

/// A number of bytes.
///
/// `KiB`, `MiB`, `GiB` and `TiB` are powers of 1,024; `kB`, `MB`, `GB` and `TB` are powers of
/// 1,000. Case and a space before the unit do not matter.
///
/// ```
/// use tightrope::Bytes;
///
/// assert_eq!("0.5 GiB".parse::<Bytes>()?, Bytes::mib(512));
/// assert_eq!(Bytes::new(1536).to_string(), "1.5 KiB");
/// # Ok::<(), tightrope::Error>(())
/// ```
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Bytes(u64);

impl Bytes {
    /// Exactly `bytes` bytes.
    pub const fn new(bytes: u64) -> Self {
        Self(bytes)
    }

    /// `count` times 1,024 bytes.
    pub const fn kib(count: u64) -> Self {
        Self(count.saturating_mul(1 << 10))
    }

    /// `count` times 1,024² bytes.
    pub const fn mib(count: u64) -> Self {
        Self(count.saturating_mul(1 << 20))
    }

    /// `count` times 1,024³ bytes.
    pub const fn gib(count: u64) -> Self {
        Self(count.saturating_mul(1 << 30))
    }

    /// The count as a plain number.
    pub const fn get(self) -> u64 {
        self.0
    }
}

impl FromStr for Bytes {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let invalid = |why: &str| {
            Error::invalid(format!("`{text}` is not a size: {why}; write it like 512MiB or 1.5GiB"))
        };
        let trimmed = text.trim();
        if trimmed.ends_with('%') {
            return Err(invalid("there is nothing here for it to be a share of"));
        }
        let (number, unit) =
            trimmed.split_at(trimmed.find(char::is_alphabetic).unwrap_or(trimmed.len()));
        let scale: u64 = match unit.to_ascii_lowercase().as_str() {
            "" | "b" => 1,
            "kib" | "k" => 1 << 10,
            "mib" | "m" => 1 << 20,
            "gib" | "g" => 1 << 30,
            "tib" | "t" => 1 << 40,
            "kb" => 1_000,
            "mb" => 1_000_000,
            "gb" => 1_000_000_000,
            "tb" => 1_000_000_000_000,
            _ => return Err(invalid("the unit is unknown")),
        };
        let too_large = || invalid("it is too large");
        // A float would round a long whole number.
        if let Ok(count) = number.trim().parse::<u64>() {
            return count.checked_mul(scale).map(Self).ok_or_else(too_large);
        }
        let number: f64 = number.trim().parse().map_err(|_| invalid("the number is unreadable"))?;
        match (number * scale as f64).round() {
            _ if number.is_sign_negative() => Err(invalid("it is negative")),
            _ if scale == 1 && number.fract() > 0.0 => Err(invalid("it has a fraction of a byte")),
            bytes if bytes < u64::MAX as f64 => Ok(Self(bytes as u64)),
            _ => Err(too_large()),
        }
    }
}

impl fmt::Display for Bytes {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        // Budgets are compared in MiB, so that unit serves until the numbers get long.
        let (scale, unit) = match self.0 {
            0..1024 => (1u64, "B"),
            1024..0x10_0000 => (1 << 10, "KiB"),
            0x10_0000..0x4_0000_0000 => (1 << 20, "MiB"),
            _ => (1 << 30, "GiB"),
        };
        let decimals = usize::from(!self.0.is_multiple_of(scale));
        f.pad(&format!("{:.decimals$} {unit}", self.0 as f64 / scale as f64))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn parses_the_usual_spellings() {
        for (text, bytes) in
            [("1400MiB", 1400 << 20), (" 2 gib ", 2 << 30), ("512mb", 512_000_000), ("77", 77)]
        {
            assert_eq!(text.parse::<Bytes>().unwrap().get(), bytes, "{text}");
        }
    }

    #[test]
    fn whole_numbers_are_exact() {
        for bytes in [(1 << 53) + 1, u64::MAX] {
            assert_eq!(bytes.to_string().parse::<Bytes>().unwrap().get(), bytes);
        }
    }

    #[test]
    fn names_what_it_cannot_parse() {
        let out_of_range = ["-1MiB", "-0.4", "1.5", "99999999999TiB", "16777216.0TiB", "80%"];
        for text in ["", "MiB", "1,5GiB", "12 parsecs", "nan"].into_iter().chain(out_of_range) {
            let message = text.parse::<Bytes>().unwrap_err().to_string();
            assert!(message.contains(&format!("`{text}`")), "{message}");
        }
    }
}
