//! A temporary copy of a tiny model, for a test to change.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use half::{bf16, f16};
use safetensors::tensor::TensorView;
use safetensors::{Dtype, SafeTensors};
use serde_json::{Value, json};
use slabserve_files::hub::DEFAULT_MODEL;
use slabserve_files::read_json;
use tempfile::TempDir;
use tokio::sync::OnceCell;

use super::{HYBRIDS, MORE_FAMILIES, Process, VOCABULARY, slabserve};

pub const WEIGHTS: &str = "model.safetensors";

const CONVERTED_WEIGHTS: &str = "mlx.safetensors";

/// A token that occurs in no ordinary prompt.
pub const POISON: u32 = VOCABULARY - 1;

pub struct Folder(TempDir);

pub type Tensors = BTreeMap<String, Tensor>;

#[derive(Clone)]
pub struct Tensor {
    pub shape: Vec<usize>,
    pub values: Vec<f32>,
    /// The type that the tensor is stored in.
    pub dtype: Dtype,
}

pub fn fixtures() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures")
}

pub fn family_folder(family: &str) -> PathBuf {
    if MORE_FAMILIES.contains(&family) {
        return fixtures().join("families").join(family);
    }
    if super::QUANTIZED.contains(&family) {
        return fixtures().join("quantized").join(family);
    }
    fixtures().join(if HYBRIDS.contains(&family) { "hybrids" } else { "models" }).join(family)
}

/// The paths of the files in `folder` and in its subfolders, relative to it.
pub fn files_in(folder: &Path) -> Vec<String> {
    let names =
        fs::read_dir(folder).unwrap().map(|it| it.unwrap().file_name().into_string().unwrap());
    let files = |name: String| match folder.join(&name) {
        inner if inner.is_dir() => {
            files_in(&inner).iter().map(|it| format!("{name}/{it}")).collect()
        }
        _ => vec![name],
    };
    names.flat_map(files).collect()
}

/// What `download` prints. The first run fetches 270 MB into the usual cache.
pub async fn smollm2_folder() -> &'static Path {
    static FOLDER: OnceCell<PathBuf> = OnceCell::const_new();
    let download = async || {
        let ended = Process::run(slabserve("download").arg(DEFAULT_MODEL)).await;
        PathBuf::from(ended.stdout.strip_suffix('\n').unwrap())
    };
    FOLDER.get_or_init(download).await
}

impl Folder {
    pub fn tiny(family: &str) -> Self {
        Self::of_parts([fixtures().join("tokenizer"), family_folder(family)])
    }

    pub fn of_parts(sources: impl IntoIterator<Item = PathBuf>) -> Self {
        let folder = Self(TempDir::new().unwrap());
        for source in sources {
            let files = fs::read_dir(source).unwrap().map(Result::unwrap);
            for file in files.filter(|file| file.file_name() != CONVERTED_WEIGHTS) {
                fs::copy(file.path(), folder.0.path().join(file.file_name())).unwrap();
            }
        }
        folder
    }

    /// A model that embeds or reranks, with the folders of its modules.
    pub fn pooling(name: &str) -> Self {
        let (folder, source) =
            (Self(TempDir::new().unwrap()), fixtures().join("pooling").join(name));
        for name in files_in(&source) {
            fs::create_dir_all(folder.file(&name).parent().unwrap()).unwrap();
            fs::copy(source.join(&name), folder.file(&name)).unwrap();
        }
        folder
    }

    /// A model as MLX's converter writes it.
    pub fn converted(family: &str) -> Self {
        let folder = Self::tiny(family);
        fs::copy(family_folder(family).join(CONVERTED_WEIGHTS), folder.file(WEIGHTS)).unwrap();
        folder
    }

    /// A model whose activations turn to NaN at [`POISON`].
    pub fn poisoned(family: &str) -> Self {
        Self::tiny(family).with_own_head(|embedding, head| {
            embedding.row(POISON).fill(f32::NAN);
            // With a logit of zero it is never the greedy choice.
            head.row(POISON).fill(0.0);
        })
    }

    pub fn file(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    pub fn without(self, name: &str) -> Self {
        fs::remove_file(self.file(name)).unwrap();
        self
    }

    pub fn with_bytes(self, name: &str, edit: impl FnOnce(&mut Vec<u8>)) -> Self {
        let mut bytes = fs::read(self.file(name)).unwrap_or_default();
        edit(&mut bytes);
        fs::write(self.file(name), bytes).unwrap();
        self
    }

    pub fn with_text(self, name: &str, text: &str) -> Self {
        self.with_bytes(name, |bytes| *bytes = text.into())
    }

    pub fn with_json(self, name: &str, edit: impl FnOnce(&mut Value)) -> Self {
        // Mamba's config is not strict JSON.
        let mut json = read_json(&self.file(name)).unwrap();
        edit(&mut json);
        self.with_bytes(name, |bytes| *bytes = serde_json::to_vec_pretty(&json).unwrap())
    }

    /// Sets these fields of `config.json`, and of its `text_config` if it has one.
    pub fn with_config(self, fields: Value) -> Self {
        let Value::Object(fields) = fields else { panic!("{fields} is not an object") };
        self.with_json("config.json", |config| {
            if let Some(Value::Object(text_config)) = config.get_mut("text_config") {
                text_config.extend(fields.clone());
            }
            config.as_object_mut().unwrap().extend(fields);
        })
    }

    /// Unties the head if it is tied. `edit` gets the embedding and the head.
    pub fn with_own_head(self, edit: impl FnOnce(&mut Tensor, &mut Tensor)) -> Self {
        const HEAD: &str = "lm_head.weight";
        self.with_config(json!({"tie_word_embeddings": false})).with_tensors(|tensors| {
            let head = tensors.remove(HEAD);
            let names = ["embed_tokens.weight", "embeddings.weight"];
            let is_embedding = |name: &str| names.iter().any(|end| name.ends_with(end));
            let (_, embedding) = tensors.iter_mut().find(|(name, _)| is_embedding(name)).unwrap();
            let mut head = head.unwrap_or_else(|| embedding.clone());
            edit(embedding, &mut head);
            tensors.insert(HEAD.into(), head);
        })
    }

    pub fn with_tensors(self, edit: impl FnOnce(&mut Tensors)) -> Self {
        self.with_tensors_in(WEIGHTS, edit)
    }

    pub fn with_tensors_in(self, file: &str, edit: impl FnOnce(&mut Tensors)) -> Self {
        let mut tensors = self.tensors_in(file);
        edit(&mut tensors);
        self.with_weights_file(file, &tensors)
    }

    /// Spreads the tensors over three shards, so that a fused matrix's parts are in different
    /// files.
    pub fn sharded(mut self) -> Self {
        let mut shards = BTreeMap::<_, Tensors>::new();
        let mut owners = BTreeMap::new();
        for (index, (name, tensor)) in self.tensors().into_iter().enumerate() {
            let shard = format!("model-0000{}-of-00003.safetensors", index % 3 + 1);
            owners.insert(name.clone(), shard.clone());
            shards.entry(shard).or_default().insert(name, tensor);
        }
        for (shard, tensors) in shards {
            self = self.with_weights_file(&shard, &tensors);
        }
        let index = json!({"metadata": {}, "weight_map": owners}).to_string();
        self.without(WEIGHTS).with_bytes("model.safetensors.index.json", |to| *to = index.into())
    }

    pub fn with_weights_file(self, name: &str, tensors: &Tensors) -> Self {
        let data: Vec<_> = tensors.values().map(Tensor::bytes).collect();
        let views = tensors.iter().zip(&data).map(|((name, tensor), bytes)| {
            (name, TensorView::new(tensor.dtype, tensor.shape.clone(), bytes).unwrap())
        });
        fs::write(self.file(name), safetensors::serialize(views, None).unwrap()).unwrap();
        self
    }

    /// Reads the tensors, which must still be f32 and in one file.
    pub fn tensors(&self) -> Tensors {
        self.tensors_in(WEIGHTS)
    }

    fn tensors_in(&self, file: &str) -> Tensors {
        let bytes = fs::read(self.file(file)).unwrap();
        let read = |(name, view): (String, TensorView)| {
            assert_eq!(view.dtype(), Dtype::F32);
            let values = view.data().as_chunks().0.iter().copied().map(f32::from_le_bytes);
            let (shape, values) = (view.shape().to_vec(), values.collect());
            (name, Tensor { shape, values, dtype: Dtype::F32 })
        };
        SafeTensors::deserialize(&bytes).unwrap().tensors().into_iter().map(read).collect()
    }
}

impl AsRef<Path> for Folder {
    fn as_ref(&self) -> &Path {
        self.0.path()
    }
}

impl Tensor {
    pub fn row(&mut self, index: u32) -> &mut [f32] {
        self.values.chunks_mut(self.shape[1]).nth(index as usize).unwrap()
    }

    fn bytes(&self) -> Vec<u8> {
        let values = self.values.iter().copied();
        match self.dtype {
            Dtype::F32 => values.flat_map(f32::to_le_bytes).collect(),
            Dtype::BF16 => values.map(bf16::from_f32).flat_map(bf16::to_le_bytes).collect(),
            Dtype::F16 => values.map(f16::from_f32).flat_map(f16::to_le_bytes).collect(),
            Dtype::I8 => values.map(|value| value as u8).collect(),
            other => panic!("cannot write {other}"),
        }
    }
}
