//! Undoes what llama.cpp's converter does to tensors: fusing, reordering, and folding in constants.

use anyhow::{Result, ensure};

use super::architectures::{Architecture, Converted};
use super::keys::{Keys, Ssm};
use super::names::Name;
use super::view::View;

/// Returns the tensors that `view` was made from. They still have GGUF's names.
pub fn undo<'a>(
    architecture: &Architecture,
    keys: &Keys,
    name: Name<'a>,
    view: &View,
) -> Result<Vec<(Name<'a>, View)>> {
    let restore = |(module, mut view): (&'a str, View)| {
        for converted in architecture.converted {
            match converted {
                Converted::PairedRows if matches!(module, "attn_q" | "attn_k") => {
                    view = in_halves(&view, keys.head_dim()?)?;
                }
                Converted::NormsPlusOne if module.ends_with("_norm") && module != "ssm_norm" => {
                    view.change = Some(|weight| weight - 1.0);
                }
                Converted::TiledHeads if is_recurrent(keys, name) => {
                    view = DeltaNet::read(keys)?.grouped(module, view)?;
                }
                _ => {}
            }
        }
        if module == "ssm_a" {
            view.change = Some(|rate| (-rate).ln());
        }
        Ok((Name { module, ..name }, view))
    };
    unfused(architecture, keys, name, view)?.into_iter().map(restore).collect()
}

fn is_recurrent(keys: &Keys, name: Name) -> bool {
    name.layer.is_some_and(|layer| keys.tensor_in(layer, "ssm_a").is_some())
}

fn unfused<'a>(
    architecture: &Architecture,
    keys: &Keys,
    name: Name<'a>,
    view: &View,
) -> Result<Vec<(&'a str, View)>> {
    fn named<const N: usize>(names: [&str; N], views: [View; N]) -> Vec<(&str, View)> {
        names.into_iter().zip(views).collect()
    }
    let is_fused_in_family = architecture.converted.contains(&Converted::KeepsQkvFused);
    Ok(match name.module {
        "attn_qkv" if !is_fused_in_family && !is_recurrent(keys, name) => {
            let width = keys.kv_heads()? * keys.head_dim()?;
            let queries = view.shape()[0].saturating_sub(2 * width);
            named(["attn_q", "attn_k", "attn_v"], view.split([queries, width, width])?)
        }
        "attn_qkv_gate" => {
            let net = DeltaNet::read(keys)?;
            named(["attn_qkv", "attn_gate"], view.split([net.keys + net.values, net.values])?)
        }
        "ssm_beta_alpha" => {
            named(["ssm_beta", "ssm_alpha"], view.split([DeltaNet::read(keys)?.heads; 2])?)
        }
        // Qwen3-Next's other projections are taken apart, unless the file is an early one.
        "ssm_ba" if !keys.has("ssm_in.weight") => {
            let DeltaNet { heads, key_heads, .. } = DeltaNet::read(keys)?;
            view.ensure_size(0, 2 * heads)?;
            let share = heads / key_heads;
            let half = |half: usize| {
                view.reordered(heads, move |head| head + (head / share + half) * share)
            };
            named(["ssm_beta", "ssm_alpha"], [0, 1].map(half))
        }
        module => vec![(module, view.clone())],
    })
}

/// The file has side by side the two rows that rotate together, and the families have them half a
/// head apart.
fn in_halves(view: &View, head_dim: usize) -> Result<View> {
    let (rows, half) = (view.shape()[0], head_dim / 2);
    ensure!(half > 0 && head_dim == 2 * half, "heads of {head_dim} cannot be rotated");
    view.ensure_size(0, rows.next_multiple_of(head_dim))?;
    Ok(view.reordered(rows, move |row| {
        let within = row % head_dim;
        row - within + within % half * 2 + within / half
    }))
}

/// The sizes of Qwen's Gated DeltaNet.
struct DeltaNet {
    key_heads: usize,
    heads: usize,
    /// The width of the queries and the keys together.
    keys: usize,
    values: usize,
}

impl DeltaNet {
    fn read(keys: &Keys) -> Result<Self> {
        let Ssm { heads, width, groups, state, .. } = keys.ssm()?;
        Ok(Self { key_heads: groups, heads, values: width, keys: 2 * groups * state })
    }

    /// The file's value heads cycle through the key heads. The family's are grouped by key head.
    fn grouped(&self, module: &str, mut view: View) -> Result<View> {
        let Self { key_heads, heads, keys, values } = *self;
        let (share, value_dim) = (heads / key_heads, values / heads);
        let (before, width) = match module {
            _ if share == 1 => return Ok(view),
            "attn_qkv" | "ssm_conv1d" => (keys, value_dim),
            "attn_gate" => (0, value_dim),
            "ssm_alpha" | "ssm_beta" | "ssm_a" | "ssm_dt" => (0, 1),
            "ssm_out" => {
                view.ensure_size(1, values)?;
                let input = |column| transposed(column, [share, key_heads], value_dim) as u32;
                view.input_order = Some((0..values).map(input).collect());
                return Ok(view);
            }
            _ => return Ok(view),
        };
        view.ensure_size(0, before + heads * width)?;
        Ok(view.reordered(before + heads * width, move |row| match row.checked_sub(before) {
            Some(row) => before + transposed(row, [key_heads, share], width),
            None => row,
        }))
    }
}

/// Where `index` lands when a grid of heads, each `width` long, is transposed.
fn transposed(index: usize, [rows, columns]: [usize; 2], width: usize) -> usize {
    let head = index / width;
    (head % columns * rows + head / columns) * width + index % width
}
