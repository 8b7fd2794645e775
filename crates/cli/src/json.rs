//! Writing JSON, for a terminal or for another process.

use std::fmt::Write;
use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;

use rustix::fs::MemfdFlags;
use serde::Serialize;

/// One line of ASCII. JSON itself would let some control characters through.
pub fn line(value: &impl Serialize) -> serde_json::Result<String> {
    let mut line = String::new();
    for unit in serde_json::to_string(value)?.encode_utf16() {
        let _ = match u8::try_from(unit) {
            Ok(byte @ ..0x7f) => line.write_char(byte.into()),
            _ => write!(line, "\\u{unit:04x}"),
        };
    }
    Ok(line + "\n")
}

/// A file to pass over a socket, for a value that may be longer than any message.
pub fn in_memory(value: &impl Serialize) -> io::Result<File> {
    let bytes = serde_json::to_vec(value)?;
    os::file_size::check(bytes.len() as u64)?;
    let file = File::from(rustix::fs::memfd_create("softverbs-json", MemfdFlags::CLOEXEC)?);
    file.write_all_at(&bytes, 0).map(|()| file)
}

#[cfg(test)]
mod tests {
    #[test]
    fn any_text_comes_back_from_plain_ascii() {
        let text = "\"é\n\x1b\u{9b}\x7f\u{202e}😀";
        let line = super::line(&text).unwrap();
        assert!(line.trim_end().bytes().all(|byte| byte.is_ascii_graphic()));
        assert_eq!(serde_json::from_str::<String>(&line).unwrap(), text);
    }
}
