//! Getting bytes to and from other machines: listening, dialling, TLS and buffering.
//!
//! Nothing here knows a command or a reply.

mod buffered;
mod buffers;
mod flow;
mod late_errors;
mod local;
mod memory;
mod own_listeners;
mod plain_answer;
mod progress;
mod proxy;
mod read_budget;
mod resolver;
mod shutdown;
mod socket_state;
mod splice;
mod stream;
mod system;
mod tcp;
mod tls;

pub(crate) use buffered::{BufferedStream, Meter};
pub(crate) use buffers::Input;
pub(crate) use flow::{Broken, Flow};
pub(crate) use local::{BlockingSocket, LocalStream};
pub(crate) use memory::MemoryStream;
pub(crate) use own_listeners::is_own_listener;
pub(crate) use plain_answer::PlainAnswer;
pub(crate) use progress::Progress;
pub(crate) use proxy::{Proxy, connect_to_node, proxy_for, use_proxy};
pub(crate) use read_budget::{ReadBudget, Reservation};
pub(crate) use shutdown::Shutdown;
pub(crate) use stream::{BoxFuture, Dialler, Duplex, Stream};
pub(crate) use system::{
    describe_failure, is_out_of_descriptors, original_descriptor_limit, raise_descriptor_limit,
    within,
};
pub(crate) use tcp::{Listener, TcpDialler, connect, listen, tune};
pub(crate) use tls::{
    KeyHolder, accept_tls, accept_with_key, can_leave_tls, connect_tls, connect_with_key, leave_tls,
};
