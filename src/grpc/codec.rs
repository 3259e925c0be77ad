//! prost's codec, with a limit on a request's lists.
//!
//! An empty message takes two bytes on the wire and 48 once decoded, so bytes alone are no bound.

use std::any::TypeId;
use std::marker::PhantomData;

use prost::Message;
use prost::bytes::Buf;
use prost::encoding::{DecodeContext, decode_key, skip_field};
use tonic::Status;
use tonic::codec::{Codec, DecodeBuf, Decoder};
use tonic_prost::{ProstDecoder, ProstEncoder};

use super::proto::GenerateRequest;
use crate::request::Failure;

const MAX_ITEMS: usize = 1 << 16;

/// The tags of `messages` and `stop` in `GenerateRequest`.
const LIST_TAGS: [u32; 2] = [3, 7];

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
        if TypeId::of::<Received>() == TypeId::of::<GenerateRequest>() {
            check_list_items(wire.chunk())?;
        }
        self.0.decode(wire)
    }
}

/// Stops at a malformed field, which decoding then reports.
fn check_list_items(mut wire: &[u8]) -> Result<(), Failure> {
    let tags = std::iter::from_fn(|| {
        let (tag, wire_type) = decode_key(&mut wire).ok()?;
        skip_field(wire_type, tag, &mut wire, DecodeContext::default()).ok()?;
        Some(tag)
    });
    if tags.filter(|tag| LIST_TAGS.contains(tag)).nth(MAX_ITEMS).is_some() {
        let problem = format!("more items than the limit of {MAX_ITEMS}");
        return Err(Failure::invalid("messages and stop", problem));
    }
    Ok(())
}
