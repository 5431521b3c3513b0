//! Getting bytes to and from other machines: listening, dialling, TLS and buffering.
//!
//! Nothing here knows a command or a reply.

mod audit;
mod buffered;
mod buffers;
mod certificates;
#[cfg(feature = "certs")]
mod der;
mod expiry;
mod faulty;
mod flow;
mod identity;
#[cfg(feature = "certs")]
mod issuing;
mod late_errors;
mod plain_answer;
mod progress;
mod read_budget;
mod refusal;
mod resolver;
mod shutdown;
mod socket_state;
mod splice;
mod stream;
mod system;
mod tcp;
mod tls;
mod trust;

pub(crate) use audit::audit;
pub(crate) use buffered::{BufferedStream, Meter};
pub(crate) use buffers::Input;
pub(crate) use certificates::Folder;
pub(crate) use expiry::{Expiry, unix_now};
pub(crate) use faulty::FaultSwitch;
pub(crate) use flow::{Broken, Flow};
pub(crate) use plain_answer::PlainAnswer;
pub(crate) use progress::Progress;
pub(crate) use read_budget::{ReadBudget, Reservation};
pub(crate) use refusal::{describe_failure, is_certificate_refusal};
pub(crate) use shutdown::Shutdown;
pub(crate) use stream::{BoxFuture, Dialler, Duplex, Stream};
pub(crate) use system::{
    is_out_of_descriptors, original_descriptor_limit, raise_descriptor_limit, within,
};
pub(crate) use tcp::{Listener, TcpDialler, connect, listen, tune};
pub(crate) use tls::Credentials;
