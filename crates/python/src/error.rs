//! The library's errors as the exceptions of `pyrosome.errors`.

use pyo3::prelude::*;
use pyrosome_comm::{Error, ErrorKind};

pub fn exception(py: Python<'_>, class: &str, message: &str, rank: Option<usize>) -> PyErr {
    py.import("pyrosome.errors")
        .and_then(|errors| errors.call_method1(class, (message, rank)))
        .map_or_else(|error| error, PyErr::from_value)
}

pub fn bad_input(py: Python<'_>, message: &str) -> PyErr {
    exception(py, "InputError", message, None)
}

pub trait OrRaise<T> {
    fn or_raise(self, py: Python<'_>) -> PyResult<T>;
}

impl<T> OrRaise<T> for Result<T, Error> {
    fn or_raise(self, py: Python<'_>) -> PyResult<T> {
        self.map_err(|error| {
            let class = match error.kind() {
                _ if matches!(error, Error::NoSuchExpert { .. } | Error::NoSuchRow { .. }) => "OutOfRangeError",
                ErrorKind::Input => "InputError",
                ErrorKind::Refused => "RefusedError",
                ErrorKind::Timeout => "PeerTimeoutError",
                ErrorKind::PeerLost => "PeerLostError",
                ErrorKind::Setup => "SetupError",
                ErrorKind::Interrupted | ErrorKind::System => "Error",
            };
            exception(py, class, &error.to_string(), error.peer())
        })
    }
}
