//! The operations that work on each value, or on each row, by itself.

use crate::ops::op;
use crate::{Node, own_kernels};
use llama_cpp_sys_2 as sys;
use std::f32::consts::FRAC_2_PI;
use std::ops::{Add, Div, Mul};

impl Node<'_> {
    pub fn scale(self, factor: f32) -> Self {
        if factor == 1.0 { self } else { op!(self, ggml_scale(self.operand(), factor)) }
    }

    pub fn clamp(self, least: f32, most: f32) -> Self {
        op!(self, ggml_clamp(self.operand(), least, most))
    }

    /// Nothing but `value`, in this shape.
    pub fn filled(self, value: f32) -> Self {
        op!(self, ggml_fill(self.operand(), value))
    }

    pub fn row_sums(self) -> Self {
        op!(self, ggml_sum_rows(self.operand()))
    }

    pub fn sigmoid(self) -> Self {
        op!(self, ggml_sigmoid(self.operand()))
    }

    pub fn softplus(self) -> Self {
        op!(self, ggml_softplus(self.operand()))
    }

    pub fn rms_norm(self, epsilon: f32) -> Self {
        op!(self, ggml_rms_norm(self.operand(), epsilon))
    }

    /// `rms_norm`, times `weight`.
    pub fn weighted_norm(self, weight: Self, epsilon: f32) -> Self {
        own_kernels::weighted_norm(self, weight, epsilon).unwrap_or_else(|| self.rms_norm(epsilon) * weight)
    }

    pub fn softmax(self) -> Self {
        op!(self, ggml_soft_max(self.operand()))
    }

    /// `silu(self) * up`.
    pub fn swiglu(self, up: Self) -> Self {
        op!(self, ggml_swiglu_split(self.operand(), self.beside(up)))
    }

    /// `g * sigmoid(alpha * g) * (u + 1)`, where `g` is `self` up to `limit`, and `u` is `up` within it of zero.
    pub fn clamped_swiglu(self, up: Self, alpha: f32, limit: f32) -> Self {
        op!(self, ggml_swiglu_oai(self.operand(), self.beside(up), alpha, limit))
    }

    /// `silu(g) * u`, clamped in the same way.
    pub fn swiglu_within(self, up: Self, limit: f32) -> Self {
        op!(self, ggml_swiglu_clamp(self.operand(), self.beside(up), limit))
    }

    /// `gelu(self) * up`.
    pub fn geglu(self, up: Self) -> Self {
        op!(self, ggml_geglu_split(self.operand(), self.beside(up)))
    }

    /// `self * factor + addend`.
    pub fn scale_and_add(self, factor: f32, addend: f32) -> Self {
        op!(self, ggml_scale_bias(self.operand(), factor, addend))
    }

    /// Gives each row a mean of zero and a variance of one.
    pub fn layer_norm(self, epsilon: f32) -> Self {
        op!(self, ggml_norm(self.operand(), epsilon))
    }

    pub fn silu(self) -> Self {
        op!(self, ggml_silu(self.operand()))
    }

    /// By the error function or by tanh. Where ggml computes it, it is only within 1e-3 of either unless `is_exact`.
    pub fn gelu(self, by_erf: bool, is_exact: bool) -> Self {
        let linear = 2.0 * FRAC_2_PI.sqrt();
        own_kernels::gelu(self, by_erf).unwrap_or_else(|| match (is_exact, by_erf) {
            (false, _) => op!(self, ggml_gelu(self.operand())),
            (true, true) => op!(self, ggml_gelu_erf(self.operand())),
            (true, false) => self * (self * (self * self).scale_and_add(0.044715 * linear, linear)).sigmoid(),
        })
    }

    pub fn relu(self) -> Self {
        op!(self, ggml_relu(self.operand()))
    }

    pub fn tanh(self) -> Self {
        op!(self, ggml_tanh(self.operand()))
    }

    pub fn squared(self) -> Self {
        op!(self, ggml_sqr(self.operand()))
    }

    pub fn sqrt(self) -> Self {
        op!(self, ggml_sqrt(self.operand()))
    }

    pub fn abs(self) -> Self {
        op!(self, ggml_abs(self.operand()))
    }

    pub fn sign(self) -> Self {
        op!(self, ggml_sgn(self.operand()))
    }
}

impl Add for Node<'_> {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        op!(self, ggml_add(self.operand(), self.beside(other)))
    }
}

impl Div for Node<'_> {
    type Output = Self;

    fn div(self, other: Self) -> Self {
        op!(self, ggml_div(self.operand(), self.beside(other)))
    }
}

impl Mul for Node<'_> {
    type Output = Self;

    fn mul(self, other: Self) -> Self {
        op!(self, ggml_mul(self.operand(), self.beside(other)))
    }
}
