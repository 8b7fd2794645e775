//! Times, as users write them.

use std::time::Duration;

const LONGEST: Duration = Duration::from_secs(365 * 24 * 60 * 60);

/// The parsers of times and sizes overflow on some numbers that are longer than any `u64`.
pub(crate) fn check_digits(text: &str) -> Result<&str, String> {
    const MOST: usize = 20;
    let fits = text.bytes().filter(u8::is_ascii_digit).count() <= MOST;
    fits.then_some(text).ok_or_else(|| format!("a value has at most {MOST} digits"))
}

/// A bare number is seconds.
pub fn parse(text: &str) -> Result<Duration, String> {
    let text = check_digits(text)?.trim().to_lowercase();
    let unit = if text.parse::<f64>().is_ok() { "s" } else { "" };
    match humantime::parse_duration(&format!("{text}{unit}")) {
        Ok(time) if time.is_zero() || time > LONGEST => {
            Err("it must be more than zero, and at most a year".into())
        }
        Ok(time) => Ok(time),
        Err(_) => Err("expected a time such as 500ms, 60s, 1.5m or 2h".into()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn people_write_a_time_in_many_ways() {
        for text in ["90", " 90 S ", "1.5m", "1m 30s", "90000MS"] {
            assert_eq!(parse(text), Ok(Duration::from_secs(90)), "{text}");
        }
        for text in ["", "0", "-1", "soon", "5 parsecs", "nan", "9999999999999h"] {
            assert!(parse(text).is_err(), "{text}");
        }
    }
}
