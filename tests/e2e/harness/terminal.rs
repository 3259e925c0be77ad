//! A child whose controlling terminal is a pty, so that Ctrl-C is a key and not a `kill`.

use std::fs::File;
use std::io::{self, Read, Write};
use std::os::unix::process::CommandExt;
use std::process::{Child, Command};
use std::sync::mpsc::{self, Receiver};
use std::thread;

use nix::libc;
use nix::pty::{OpenptyResult, openpty};

use super::eventually;

pub struct Terminal {
    child: Child,
    keyboard: File,
    screen: Receiver<Vec<u8>>,
    unread: Vec<u8>,
}

impl Terminal {
    pub fn spawn(mut command: Command) -> Self {
        let OpenptyResult { master, slave } = openpty(None, None).unwrap();
        let end = || slave.try_clone().unwrap();
        command.env("TERM", "xterm").stdin(end()).stdout(end()).stderr(end());
        let take_control = || {
            // SAFETY: neither call is given a pointer.
            let failed =
                unsafe { libc::setsid() < 0 || libc::ioctl(0, libc::TIOCSCTTY as _, 0) < 0 };
            if failed { Err(io::Error::last_os_error()) } else { Ok(()) }
        };
        // SAFETY: it makes only system calls, which are safe between fork and exec.
        let child = unsafe { command.pre_exec(take_control) }.spawn().unwrap();

        let keyboard = File::from(master);
        let (mut display, (shown, screen)) = (keyboard.try_clone().unwrap(), mpsc::channel());
        thread::spawn(move || {
            let mut bytes = [0; 4096];
            while let Ok(count @ 1..) = display.read(&mut bytes) {
                _ = shown.send(bytes[..count].to_vec());
            }
        });
        Self { child, keyboard, screen, unread: Vec::new() }
    }

    pub fn press(&mut self, keys: &str) {
        self.keyboard.write_all(keys.as_bytes()).unwrap();
    }

    /// Waits for `marker`, and gives what was shown between the last one and it.
    pub async fn until(&mut self, marker: &str) -> String {
        eventually(async || {
            let has_ended = self.child.try_wait().unwrap();
            self.unread.extend(self.screen.try_iter().flatten());
            let found = self.unread.windows(marker.len()).position(|it| it == marker.as_bytes());
            let Some(at) = found else {
                let shown = String::from_utf8_lossy(&self.unread);
                assert_eq!(has_ended, None, "it ended without {marker:?}: {shown:?}");
                return Err(format!("{marker:?} is not in {shown:?}"));
            };
            let before = self.unread.drain(..at + marker.len()).take(at).collect();
            Ok(String::from_utf8(before).unwrap())
        })
        .await
    }

    pub async fn exit_code(&mut self) -> Option<i32> {
        eventually(async || self.child.try_wait().unwrap().ok_or("it still runs".into()))
            .await
            .code()
    }
}

impl Drop for Terminal {
    fn drop(&mut self) {
        _ = self.child.kill();
        _ = self.child.wait();
    }
}
