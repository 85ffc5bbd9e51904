//! One case: its data, and how its results are judged. The browser tests compile this too, so nothing
//! here may block.

use serde::Deserialize;
use serde_json::Value;
use tightrope::{DType, Device, Step, Tensor};

use super::compare::mismatch;
use super::operators::{Operation, apply};

#[derive(Deserialize)]
pub struct Case {
    #[serde(default)]
    #[cfg_attr(target_family = "wasm", expect(dead_code, reason = "the page names failures"))]
    pub name: String,
    inputs: Vec<Data>,
    pub program: Vec<Operation>,
    output: Data,
    cotangent: Option<Data>,
    grads: Option<Vec<Option<Data>>>,
}

#[derive(Deserialize)]
struct Data {
    dtype: String,
    shape: Vec<usize>,
    data: Vec<Value>,
}

impl Data {
    fn numbers(&self) -> impl Iterator<Item = f64> {
        self.data
            .iter()
            .map(|value| value.as_bool().map_or_else(|| value.as_f64().unwrap(), f64::from))
    }

    fn tensor(&self, device: &Device) -> Tensor {
        match &*self.dtype {
            "f32" => {
                Tensor::from_vec(device, self.numbers().map(|x| x as f32).collect(), &self.shape)
            }
            "i32" => {
                Tensor::from_vec(device, self.numbers().map(|x| x as i32).collect(), &self.shape)
            }
            "bool" => {
                Tensor::from_vec(device, self.numbers().map(|x| x != 0.0).collect(), &self.shape)
            }
            other => panic!("the type `{other}` is unknown"),
        }
    }

    async fn mismatch(&self, got: &Tensor) -> tightrope::Result<Option<String>> {
        if (got.dtype().to_string(), got.shape()) != (self.dtype.clone(), &self.shape) {
            return Ok(Some(format!("it is {got:?} instead of {}{:?}", self.dtype, self.shape)));
        }
        let exact: Vec<f64> = match got.dtype() {
            DType::I32 => got.to_vec_async::<i32>().await?.into_iter().map(f64::from).collect(),
            DType::Bool => got.to_vec_async::<bool>().await?.into_iter().map(f64::from).collect(),
            _ => {
                let want: Vec<f32> = self.numbers().map(|x| x as f32).collect();
                return Ok(mismatch(&got.to_vec_async().await?, &want, 2e-4, 1e-5));
            }
        };
        Ok((!self.numbers().eq(exact.iter().copied())).then(|| format!("it is {exact:?}")))
    }
}

impl Case {
    pub async fn check(&self, device: &Device) -> Result<(), String> {
        let mut values: Vec<Tensor> =
            self.inputs.iter().map(|input| input.tensor(device)).collect();
        for operation in &self.program {
            values.push(apply(operation, &values)?);
        }
        let difference = self.compare(device, &values).await.map_err(|error| error.to_string())?;
        difference.map_or(Ok(()), Err)
    }

    /// Computes the output and all gradients in one plan, and describes the first wrong one.
    async fn compare(
        &self,
        device: &Device,
        values: &[Tensor],
    ) -> tightrope::Result<Option<String>> {
        let output = values.last().unwrap();
        let mut step = Step::new(device).output(output);
        let mut expected = vec![("the output".to_owned(), &self.output)];
        if let Some(cotangent) = &self.cotangent {
            let wanted: Vec<(usize, &Data)> = self
                .grads
                .iter()
                .flatten()
                .enumerate()
                .filter_map(|(n, grad)| Some((n, grad.as_ref()?)))
                .collect();
            let loss = (output * cotangent.tensor(device)).sum(..);
            let gradients = loss.grad(wanted.iter().map(|&(n, _)| &values[n]))?;
            step = gradients.iter().fold(step, |step, gradient| step.output(gradient));
            expected.extend(wanted.iter().map(|&(n, grad)| (format!("gradient {n}"), grad)));
        }
        for (got, (what, want)) in step.run_async().await?.iter().zip(expected) {
            if let Some(difference) = want.mismatch(got).await? {
                return Ok(Some(format!("{what}: {difference}")));
            }
        }
        Ok(None)
    }
}
