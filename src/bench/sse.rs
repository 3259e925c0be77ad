//! Cuts a stream of server-sent events into the data of each, however the bytes were split.

use std::mem;

#[derive(Default)]
pub struct SseReader {
    line: Vec<u8>,
    data: Vec<u8>,
    /// A line feed that comes next belongs to the same line ending.
    after_carriage_return: bool,
}

impl SseReader {
    /// The data of the events that `bytes` complete. Comments and other fields are skipped.
    pub fn push(&mut self, bytes: &[u8]) -> Vec<Vec<u8>> {
        let mut events = Vec::new();
        for &byte in bytes {
            match byte {
                b'\n' if self.after_carriage_return => {}
                b'\n' | b'\r' => events.extend(self.end_line()),
                _ => self.line.push(byte),
            }
            self.after_carriage_return = byte == b'\r';
        }
        events
    }

    fn end_line(&mut self) -> Option<Vec<u8>> {
        if self.line.is_empty() {
            self.data.pop();
            return Some(mem::take(&mut self.data)).filter(|data| !data.is_empty());
        }
        if let Some(value) = self.line.strip_prefix(b"data:") {
            self.data.extend_from_slice(value.strip_prefix(b" ").unwrap_or(value));
            self.data.push(b'\n');
        }
        self.line.clear();
        None
    }
}
