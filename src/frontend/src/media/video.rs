//! Decodes a video's frames with the ffmpeg that is installed. As in a player, damage is skipped.

use std::io::{self, BufRead, BufReader, ErrorKind, Read, Write};
use std::process::{Child, ChildStdout, Command, Stdio};

use anyhow::{Context, Result, anyhow, ensure};
use image::RgbImage;
use tempfile::NamedTempFile;

use super::still::{EncodedImage, Size, check_size};

/// Ten minutes at 30 frames a second. All of them are decoded, though few are kept.
pub const MAX_FRAMES: usize = 18_000;
const MAX_PROCESSOR_SECONDS: &str = "300";

/// Only self-contained formats are allowed. A playlist could name other files, and hosts.
const FORMATS: &str = "mov,matroska,avi,gif,apng,mpeg,mpegts,ogg,flv,asf";

const CORRUPT: &str =
    "the file is corrupt, or is not an MP4, MOV, WebM, Matroska, AVI, MPEG or GIF video";

/// A clip whose frames have been counted, but not decoded.
pub struct Video {
    source: Source,
    /// The stored frame size. Decoded frames may come out rotated.
    pub size: Size,
    pub frames: usize,
    pub frames_a_second: f64,
}

enum Source {
    File(NamedTempFile),
    /// An image file for each frame.
    Images(Vec<Vec<u8>>),
}

/// Ends the process when dropped.
struct Ffmpeg {
    child: Child,
    output: BufReader<ChildStdout>,
}

impl Video {
    pub fn open(bytes: &[u8]) -> Result<Self> {
        // An MP4 may have its index at the end, so a pipe would not do.
        let mut file = NamedTempFile::new()?;
        file.write_all(bytes)?;
        let mut ffmpeg = Ffmpeg::start(&file, &["-c", "copy", "-f", "framecrc"])?;
        let (mut size, mut tick, mut frames, mut times) = (None, None, 0, [i64::MAX, i64::MIN]);
        for line in (&mut ffmpeg.output).lines() {
            let line = line?;
            if let Some(text) = line.strip_prefix("#dimensions 0: ") {
                size = pair(text, 'x')
                    .map(|[width, height]| check_size([height, width]))
                    .transpose()?;
            } else if let Some(text) = line.strip_prefix("#tb 0: ") {
                tick = pair(text, '/').map(|[over, under]| over as f64 / under as f64);
            } else if let Some([_, _, shown, duration]) = packet(&line) {
                frames += 1;
                ensure!(frames <= MAX_FRAMES, "too many frames: the limit is {MAX_FRAMES}");
                // A packet without a timestamp reports `i64::MIN`.
                if shown != i64::MIN {
                    times = [times[0].min(shown), times[1].max(shown.saturating_add(duration))];
                }
            }
        }
        ffmpeg.finish()?;
        let (size, tick) = size.zip(tick).filter(|_| frames > 0).context(CORRUPT)?;
        let seconds = (times[1] as f64 - times[0] as f64) * tick;
        let frames_a_second = if seconds > 0.0 { frames as f64 / seconds } else { 24.0 };
        Ok(Self { source: Source::File(file), size, frames, frames_a_second })
    }

    /// As in vLLM, the images are a second apart. `measure` reads the size of one.
    pub fn of_images(
        images: Vec<Vec<u8>>,
        mut measure: impl FnMut(&[u8]) -> Result<Size>,
    ) -> Result<Self> {
        let mut size = None;
        for (number, image) in (1..).zip(&images) {
            let own = measure(image).with_context(|| format!("frame {number}"))?;
            ensure!(
                *size.get_or_insert(own) == own,
                "frame {number} differs in size from the first"
            );
        }
        let (size, frames) = (size.context("it has no frame")?, images.len());
        Ok(Self { source: Source::Images(images), size, frames, frames_a_second: 1.0 })
    }

    /// Decodes the frames at these ascending indices. `take` converts each as it arrives, so few
    /// are held at full size.
    pub fn decode(
        &self,
        indices: &[usize],
        mut take: impl FnMut(RgbImage) -> Result<RgbImage>,
    ) -> Result<Vec<RgbImage>> {
        let file = match &self.source {
            Source::File(file) => file,
            Source::Images(images) => {
                let decode = |&at: &usize| take(EncodedImage::open(&images[at])?.decode()?);
                return indices.iter().map(decode).collect();
            }
        };
        // Numbering the chosen frames as seconds stops ffmpeg from filling the gaps between them.
        let filter = format!("select='{}',setpts=N/TB", one_of(indices));
        let count = indices.len().to_string();
        let arguments = [
            "-vf",
            &filter,
            "-r",
            "1",
            "-frames:v",
            &count,
            "-pix_fmt",
            "rgb24",
            "-c:v",
            "ppm",
            "-f",
            "image2pipe",
        ];
        let (mut ffmpeg, mut frames) = (Ffmpeg::start(file, &arguments)?, Vec::new());
        while let Some(frame) = ffmpeg.next_frame()? {
            frames.push(take(frame)?);
        }
        ffmpeg.finish()?;
        // A clip that is damaged, or was trimmed without encoding it again, has packets that are never shown.
        let last = frames.last().context(CORRUPT)?.clone();
        frames.resize(indices.len(), last);
        Ok(frames)
    }
}

impl Ffmpeg {
    fn start(file: &NamedTempFile, output: &[&str]) -> Result<Self> {
        let mut command = Command::new("ffmpeg");
        command.args(["-nostdin", "-timelimit", MAX_PROCESSOR_SECONDS, "-threads", "2"]);
        command.args(["-max_pixels", &super::still::MAX_PIXELS.to_string()]);
        command
            .args(["-protocol_whitelist", "file", "-format_whitelist", FORMATS, "-i"])
            .arg(file.path());
        command.args(["-map", "0:V:0"]).args(output).arg("pipe:1");
        let spawned =
            command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::null()).spawn();
        let mut child = spawned.map_err(|error| match error.kind() {
            ErrorKind::NotFound => anyhow!("video needs ffmpeg, which is not on the server's PATH: install it, or send frames as images"),
            _ => anyhow!("cannot start ffmpeg: {error}"),
        })?;
        let output = BufReader::new(child.stdout.take().expect("it is piped"));
        Ok(Self { child, output })
    }

    /// Each frame is three lines of header, with the width and the height on the second, and then
    /// bytes.
    fn next_frame(&mut self) -> Result<Option<RgbImage>> {
        let header = (&mut self.output).lines().take(3).collect::<io::Result<Vec<_>>>()?;
        let Some(sides) = header.get(1) else { return Ok(None) };
        let [width, height] = pair(sides, ' ').context(CORRUPT)?;
        check_size([height, width])?;
        let mut frame = RgbImage::new(width as u32, height as u32);
        self.output.read_exact(&mut frame).context(CORRUPT)?;
        Ok(Some(frame))
    }

    fn finish(mut self) -> Result<()> {
        let status = self.child.wait()?;
        ensure!(
            status.code().is_some(),
            "decoding took over {MAX_PROCESSOR_SECONDS} s, or ffmpeg crashed"
        );
        ensure!(status.success(), CORRUPT);
        Ok(())
    }
}

impl Drop for Ffmpeg {
    fn drop(&mut self) {
        _ = self.child.kill();
        _ = self.child.wait();
    }
}

/// Whether frame `n` is among `indices`, as a balanced tree, because ffmpeg limits the nesting.
fn one_of(indices: &[usize]) -> String {
    match indices.split_at(indices.len() / 2) {
        ([], [only]) => format!("eq(n,{only})"),
        (low, high) => format!("if(lt(n,{}),{},{})", high[0], one_of(low), one_of(high)),
    }
}

fn pair(text: &str, between: char) -> Option<[usize; 2]> {
    let (first, second) = text.trim().split_once(between)?;
    Some([first.parse().ok()?, second.parse().ok()?])
}

/// Parses a packet's stream, decode time, presentation time and duration.
fn packet(line: &str) -> Option<[i64; 4]> {
    let numbers = line.split(',').take(4).map(|field| field.trim().parse().ok());
    numbers.collect::<Option<Vec<_>>>()?.try_into().ok()
}
