//! GPT-2, with the parameter names of its Hugging Face checkpoints.

use serde::Deserialize;

use crate::io::Safetensors;
use crate::nn::{Embedding, LayerNorm};
use crate::{Attention, Device, Error, ErrorKind, Param, Result, Tensor, module};

/// The settings of a [`Gpt2`], named as in `config.json`.
#[derive(Clone, Debug, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Gpt2Config {
    /// The number of tokens.
    pub vocab_size: usize,
    /// The longest sequence.
    #[serde(alias = "max_position_embeddings")]
    pub n_positions: usize,
    /// The width of the residual stream.
    #[serde(alias = "hidden_size")]
    pub n_embd: usize,
    /// The number of blocks.
    #[serde(alias = "num_hidden_layers")]
    pub n_layer: usize,
    /// The number of attention heads.
    #[serde(alias = "num_attention_heads")]
    pub n_head: usize,
    /// The width inside the feed-forward layers. The default is four times `n_embd`.
    pub n_inner: Option<usize>,
    /// Added to the variance in each layer norm.
    pub layer_norm_epsilon: f64,
    /// The dropout on the embeddings.
    pub embd_pdrop: f64,
    /// The dropout on attention weights.
    pub attn_pdrop: f64,
    /// The dropout on what each layer adds to the residual stream.
    pub resid_pdrop: f64,
}

/// The smallest published GPT-2.
impl Default for Gpt2Config {
    fn default() -> Self {
        Self {
            vocab_size: 50_257,
            n_positions: 1024,
            n_embd: 768,
            n_layer: 12,
            n_head: 12,
            n_inner: None,
            layer_norm_epsilon: 1e-5,
            embd_pdrop: 0.1,
            attn_pdrop: 0.1,
            resid_pdrop: 0.1,
        }
    }
}

fn unsupported(problem: String) -> Error {
    Error::new(ErrorKind::InvalidInput, format!("the model's config {problem}"))
}

impl Gpt2Config {
    /// Reads a `config.json`.
    ///
    /// # Errors
    /// If it is malformed, or asks for an architecture or an option that this model does not have.
    pub fn from_json(text: &str) -> Result<Self> {
        use serde_json::{Value, json};
        let malformed = |error| unsupported(format!("is malformed: {error}"));
        let fields: serde_json::Map<String, Value> =
            serde_json::from_str(text.trim_start_matches('\u{feff}')).map_err(malformed)?;
        let supported = [
            ("model_type", vec![json!("gpt2")]),
            (
                "activation_function",
                vec![json!("gelu_new"), json!("gelu_pytorch_tanh"), json!("gelu_fast")],
            ),
            ("tie_word_embeddings", vec![json!(true)]),
            ("scale_attn_weights", vec![json!(true)]),
            ("scale_attn_by_inverse_layer_idx", vec![json!(false)]),
            ("add_cross_attention", vec![json!(false)]),
        ];
        for (name, values) in supported {
            if let Some(value) = fields.get(name).filter(|value| !values.contains(value)) {
                return Err(unsupported(format!(
                    "has `{name}` {value}, but only {} is supported",
                    values[0]
                )));
            }
        }
        let config: Self = serde_json::from_value(fields.into()).map_err(malformed)?;
        config.validate().map(|()| config)
    }

    /// The config with all three dropout probabilities set to `p`.
    #[must_use]
    pub fn with_dropout(self, p: f64) -> Self {
        Self { embd_pdrop: p, attn_pdrop: p, resid_pdrop: p, ..self }
    }

    fn validate(&self) -> Result<()> {
        let sizes = [
            ("vocab_size", self.vocab_size, 1 << 24),
            ("n_positions", self.n_positions, 1 << 24),
            ("n_embd", self.n_embd, 1 << 20),
            ("n_inner", self.n_inner.unwrap_or(1), 1 << 22),
            ("n_head", self.n_head, self.n_embd),
            ("n_layer", self.n_layer, 1 << 12),
        ];
        if let Some((name, size, most)) =
            sizes.iter().find(|(_, size, most)| !(1..=*most).contains(size))
        {
            return Err(unsupported(format!("has `{name}` {size}, which is not from 1 to {most}")));
        }
        if self.layer_norm_epsilon < 0.0 {
            return Err(unsupported(format!(
                "has a negative `layer_norm_epsilon`, {}",
                self.layer_norm_epsilon
            )));
        }
        if !self.n_embd.is_multiple_of(self.n_head) {
            return Err(unsupported(format!(
                "has {} heads, which do not divide {}",
                self.n_head, self.n_embd
            )));
        }
        match [self.embd_pdrop, self.attn_pdrop, self.resid_pdrop]
            .iter()
            .find(|p| !(0.0..=1.0).contains(*p))
        {
            Some(p) => {
                Err(unsupported(format!("has a dropout of {p}, which is not a probability")))
            }
            None => Ok(()),
        }
    }
}

/// The GPT-2 language model. Its output layer is its token embedding.
#[derive(Debug)]
pub struct Gpt2 {
    config: Gpt2Config,
    wte: Embedding,
    wpe: Embedding,
    h: Vec<Block>,
    ln_f: LayerNorm,
}

module!(Gpt2 { wte, wpe, h, ln_f });

const INITIAL_DEVIATION: f64 = 0.02;

impl Gpt2 {
    /// A model with random weights. They take no memory or time until a step needs them.
    ///
    /// # Errors
    /// If the config's sizes do not fit together.
    pub fn new(device: &Device, config: Gpt2Config) -> Result<Self> {
        config.validate()?;
        let embedding = |rows: usize| {
            let table = Embedding::new(device, rows, config.n_embd);
            table.weight.set(Tensor::randn(device, [rows, config.n_embd]) * INITIAL_DEVIATION);
            table
        };
        Ok(Self {
            wte: embedding(config.vocab_size),
            wpe: embedding(config.n_positions),
            h: (0..config.n_layer).map(|_| Block::new(device, &config)).collect(),
            ln_f: LayerNorm::new(device, config.n_embd).with_eps(config.layer_norm_epsilon),
            config,
        })
    }

    /// Takes the weights of a Hugging Face checkpoint.
    ///
    /// # Errors
    /// If the file and the config describe different models.
    pub fn load(&self, weights: &Safetensors) -> Result<()> {
        let prefix = if weights.contains("transformer.wte.weight") { "transformer." } else { "" };
        if weights.contains(&format!("{prefix}h.{}.ln_1.weight", self.h.len())) {
            return Err(unsupported(format!(
                "has {} layers, but its weights have more",
                self.h.len()
            )));
        }
        weights.load_into(self, prefix)
    }

    /// The model's settings.
    pub fn config(&self) -> &Gpt2Config {
        &self.config
    }

    /// Maps tokens `[batch, length]` to the logits of each next token, `[batch, length, vocab_size]`.
    ///
    /// # Panics
    /// If the length is more than `n_positions`.
    pub fn forward(&self, tokens: &Tensor) -> Tensor {
        let positions = self.wpe.weight.tensor().narrow(0, 0, tokens.size(1));
        let mut x = (self.wte.forward(tokens) + positions).dropout(self.config.embd_pdrop);
        for block in &self.h {
            x = block.forward(&x, &self.config);
        }
        self.ln_f.forward(&x).matmul(self.wte.weight.tensor().t())
    }

    /// The mean cross-entropy of predicting `targets` from `tokens`, both `[batch, length]`.
    pub fn loss(&self, tokens: &Tensor, targets: &Tensor) -> Tensor {
        self.forward(tokens).flatten(0, 1).cross_entropy(&targets.flatten(0, 1))
    }
}

#[derive(Debug)]
struct Block {
    ln_1: LayerNorm,
    attn: SelfAttention,
    ln_2: LayerNorm,
    mlp: FeedForward,
}

module!(Block { ln_1, attn, ln_2, mlp });

impl Block {
    fn new(device: &Device, config: &Gpt2Config) -> Self {
        let (width, inner) = (config.n_embd, config.n_inner.unwrap_or(4 * config.n_embd));
        let norm = || LayerNorm::new(device, width).with_eps(config.layer_norm_epsilon);
        let projection = |inputs, outputs| Projection::new(device, inputs, outputs);
        Self {
            ln_1: norm(),
            attn: SelfAttention {
                c_attn: projection(width, 3 * width),
                c_proj: projection(width, width),
            },
            ln_2: norm(),
            mlp: FeedForward { c_fc: projection(width, inner), c_proj: projection(inner, width) },
        }
    }

    fn forward(&self, x: &Tensor, config: &Gpt2Config) -> Tensor {
        let x = x + self.attn.forward(&self.ln_1.forward(x), config).dropout(config.resid_pdrop);
        &x + self.mlp.forward(&self.ln_2.forward(&x)).dropout(config.resid_pdrop)
    }
}

#[derive(Debug)]
struct SelfAttention {
    c_attn: Projection,
    c_proj: Projection,
}

module!(SelfAttention { c_attn, c_proj });

impl SelfAttention {
    fn forward(&self, x: &Tensor, config: &Gpt2Config) -> Tensor {
        let heads = [x.size(0), x.size(1), config.n_head, config.n_embd / config.n_head];
        let [q, k, v] =
            self.c_attn.forward(x).chunk(-1).map(|part| part.reshape(heads).transpose(1, 2));
        let mixed = q.attention(&k, &v, Attention::new().causal(true).dropout(config.attn_pdrop));
        self.c_proj.forward(&mixed.transpose(1, 2).flatten(2, 3))
    }
}

#[derive(Debug)]
struct FeedForward {
    c_fc: Projection,
    c_proj: Projection,
}

module!(FeedForward { c_fc, c_proj });

impl FeedForward {
    fn forward(&self, x: &Tensor) -> Tensor {
        self.c_proj.forward(&self.c_fc.forward(x).gelu_tanh())
    }
}

/// A linear layer whose weight is `[inputs, outputs]`, as the checkpoints store it.
#[derive(Debug)]
struct Projection {
    weight: Param,
    bias: Param,
}

module!(Projection { weight, bias });

impl Projection {
    fn new(device: &Device, inputs: usize, outputs: usize) -> Self {
        Self {
            weight: Param::new(Tensor::randn(device, [inputs, outputs]) * INITIAL_DEVIATION),
            bias: Param::new(Tensor::zeros(device, [outputs])),
        }
    }

    #[track_caller]
    fn forward(&self, x: &Tensor) -> Tensor {
        x.matmul(&self.weight) + &self.bias
    }
}
