//! prost's codec, with a limit on a request's lists.
//!
//! An empty message takes two bytes on the wire and over a hundred once decoded, so a limit on
//! bytes is not enough.

use std::any::TypeId;
use std::marker::PhantomData;

use prost::Message;
use prost::bytes::Buf;
use prost::encoding::{DecodeContext, WireType, decode_key, decode_varint, skip_field};
use tonic::Status;
use tonic::codec::{Codec, DecodeBuf, Decoder};
use tonic_prost::{ProstDecoder, ProstEncoder};

use super::proto::{DetokenizeRequest, EmbedRequest, GenerateRequest, RerankRequest};
use crate::request::Failure;

const MAX_ITEMS: usize = 1 << 16;

/// An id may take one byte on the wire, and takes four once decoded.
const MAX_IDS: usize = 1 << 22;

type Paths = &'static [&'static [u32]];

/// The path of tags from `GenerateRequest` to each list of strings or messages.
pub const LISTS: [&[u32]; 8] =
    [&[3], &[3, 5], &[3, 7], &[6, 9], &[6, 19, 1], &[7], &[15, 1], &[17]];

#[derive(Default)]
pub struct BoundedCodec<Sent, Received>(PhantomData<(Sent, Received)>);

impl<Sent, Received> Codec for BoundedCodec<Sent, Received>
where
    Sent: Message + Send + 'static,
    Received: Message + Default + Send + 'static,
{
    type Encode = Sent;
    type Decode = Received;
    type Encoder = ProstEncoder<Sent>;
    type Decoder = BoundedDecoder<Received>;

    fn encoder(&mut self) -> Self::Encoder {
        ProstEncoder::default()
    }

    fn decoder(&mut self) -> Self::Decoder {
        BoundedDecoder(ProstDecoder::default())
    }
}

pub struct BoundedDecoder<Received>(ProstDecoder<Received>);

impl<Received: Message + Default + 'static> Decoder for BoundedDecoder<Received> {
    type Item = Received;
    type Error = Status;

    fn decode(&mut self, wire: &mut DecodeBuf<'_>) -> Result<Option<Received>, Status> {
        // tonic takes one codec for every message, and holds each message in one chunk.
        let (lists, id_lists): (Paths, Paths) = match TypeId::of::<Received>() {
            it if it == TypeId::of::<GenerateRequest>() => (&LISTS, &[&[2], &[9]]),
            it if it == TypeId::of::<DetokenizeRequest>() => (&[], &[&[1]]),
            it if it == TypeId::of::<EmbedRequest>() => (&[&[1], &[2]], &[&[2, 1]]),
            it if it == TypeId::of::<RerankRequest>() => (&[&[1]], &[]),
            _ => (&[], &[]),
        };
        let count_all = |paths: Paths, of_field| -> usize {
            paths.iter().map(|path| count(wire.chunk(), path, of_field)).sum()
        };
        if count_all(lists, |_| 1) > MAX_ITEMS {
            let problem = format!("its lists have more items than the limit of {MAX_ITEMS}");
            return Err(super::replies::status(Failure::invalid("request", problem)));
        }
        if count_all(id_lists, count_ids) > MAX_IDS {
            let problem = format!("it has more token ids than the limit of {MAX_IDS}");
            return Err(super::replies::status(Failure::invalid("request", problem)));
        }
        self.0.decode(wire)
    }
}

/// A field is one id, or a packed list in which each id ends with a byte below 128.
fn count_ids(packed: &[u8]) -> usize {
    packed.iter().filter(|&&byte| byte < 0x80).count().max(1)
}

/// Adds up `of_field` over the fields at the end of `path`.
fn count(message: &[u8], path: &[u32], of_field: fn(&[u8]) -> usize) -> usize {
    let Some((&wanted, deeper)) = path.split_first() else { return of_field(message) };
    let items = fields(message).filter(|&(tag, _)| tag == wanted);
    items.map(|(_, inner)| count(inner, deeper, of_field)).sum()
}

/// Yields each field's tag, and its bytes if it has a length. Stops at a malformed field, which
/// decoding then reports.
fn fields(mut wire: &[u8]) -> impl Iterator<Item = (u32, &[u8])> {
    std::iter::from_fn(move || {
        let (tag, wire_type) = decode_key(&mut wire).ok()?;
        if wire_type != WireType::LengthDelimited {
            skip_field(wire_type, tag, &mut wire, DecodeContext::default()).ok()?;
            return Some((tag, &[][..]));
        }
        let length = decode_varint(&mut wire).ok()?.try_into().ok()?;
        Some((tag, wire.split_off(..length)?))
    })
}
