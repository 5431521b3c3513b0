//! Checks a node's applications and forwards against the rest of the file.

use std::{collections::BTreeMap, path::Path, sync::Arc};

use toml::Spanned;

use super::{
    app_file::{AppFile, Kind},
    build::{Context, Draft, Drafts, at},
    fault::{Fault, fault},
    file::{ForwardFile, Sender},
    groups::no_group,
    spec::{AppSpec, Application, Forward, Program, Senders},
};
use crate::{
    protocol::{Name, Origin, Port},
    routing::{short_name, why_malformed},
    text::some_of,
};

impl Drafts<'_> {
    pub(super) fn named_applications(
        &self,
        node: &Draft<'_>,
        context: &mut Context,
    ) -> Result<BTreeMap<Name, Application>, Fault> {
        let named = |(name, app): (&Spanned<String>, _)| {
            let name = short_name(name.get_ref()).map_err(|cause| fault(at(name), cause))?;
            Ok((name, self.application(node, app, context)?))
        };
        node.file.apps.iter().map(named).collect()
    }

    /// A node of a fleet has only the applications that are written.
    pub(super) fn main_application(
        &self,
        node: &Draft<'_>,
        context: &mut Context,
    ) -> Result<Option<Application>, Fault> {
        match &node.file.app {
            Some(app) => self.application(node, app, context).map(Some),
            None if node.is_member => Ok(None),
            None => Ok(Some(AppSpec::Print.into())),
        }
    }

    fn application(
        &self,
        node: &Draft<'_>,
        app: &Spanned<AppFile>,
        context: &mut Context,
    ) -> Result<Application, Fault> {
        let AppFile { kind, answer, keep_names, writable, from } = app.get_ref();
        let spec = match kind {
            Kind::Print => AppSpec::Print,
            Kind::Discard => AppSpec::Discard,
            Kind::Tcp(target) => AppSpec::Tcp(target.clone()),
            Kind::Exit(_) if from.is_none() && self.owner.is_none() => {
                return Err(fault(at(app), "an exit needs `from`, to say who may dial through it"));
            }
            Kind::Exit(reach)
                if reach.ranges.is_empty() || reach.ports.as_ref().is_some_and(Vec::is_empty) =>
            {
                return Err(fault(
                    at(app),
                    "with an empty `reach` or `ports`, an exit could dial nothing",
                ));
            }
            Kind::Exit(reach) => AppSpec::Exit(reach.clone().into()),
            Kind::Inbox(path) if path.as_os_str().is_empty() => {
                return Err(fault(at(app), "`inbox` needs a folder"));
            }
            Kind::Inbox(_) if *keep_names && node.file.store.is_none() && !node.is_member => {
                let cause =
                    format!("`keep_names` needs a store: add store = \"FOLDER\" to {}", node.name);
                return Err(fault(at(app), cause));
            }
            Kind::Inbox(path) => {
                AppSpec::Inbox { folder: context.locate(path, at(app)), keeps_names: *keep_names }
            }
            Kind::Folder(path) if path.as_os_str().is_empty() => {
                return Err(fault(at(app), "`folder` needs a path"));
            }
            Kind::Folder(_) if from.is_none() && self.owner.is_none() => {
                return Err(fault(at(app), "`folder` needs `from`, to say who may use its files"));
            }
            Kind::Folder(path) => {
                AppSpec::Folder { root: context.locate(path, at(app)), is_writable: *writable }
            }
            Kind::Exec(words) => match words.split_first() {
                Some((name, arguments)) if !name.is_empty() => AppSpec::Exec(Program {
                    name: context.expand(Path::new(name), at(app)).to_string_lossy().into(),
                    arguments: arguments.to_vec(),
                    folder: context.folder.clone(),
                    answers: *answer,
                }),
                _ => return Err(fault(at(app), "`exec` needs a program")),
            },
        };
        let from = match (from, self.owner) {
            (Some(senders), _) => Some(self.origins(senders, at(app), context)?),
            (None, Some(owner)) => {
                let origins = vec![Origin { node: owner.clone(), port: Port::LOCAL }];
                Some(Senders { origins, shown: owner.to_string() }.into())
            }
            (None, None) => None,
        };
        Ok(Application { spec, from, at: at(app) })
    }

    /// The list of the application at `offset`, which all the members of a group share.
    fn origins(
        &self,
        senders: &[Spanned<Sender>],
        offset: usize,
        context: &mut Context,
    ) -> Result<Arc<Senders>, Fault> {
        if let Some(known) = context.origins.get(&offset) {
            return Ok(known.clone());
        }
        // A view is cut from a file that has been checked, and lacks most of its names.
        let is_view = self.own.is_some();
        let mut origins = Vec::new();
        for sender in senders {
            match sender.get_ref() {
                Sender::Group(group) => match self.groups.get(group) {
                    Some(members) => origins.extend(
                        members.iter().map(|node| Origin { node: node.clone(), port: Port::LOCAL }),
                    ),
                    None if is_view => {}
                    None => return Err(no_group(at(sender), group)),
                },
                Sender::One(Origin { node, .. })
                    if self.owner.is_some() && !self.positions.contains_key(node) =>
                {
                    if !is_view {
                        context
                            .warn(at(sender), format!("`from` names {node}, which is no member"));
                    }
                }
                Sender::One(origin) => origins.push(self.origin(origin, at(sender))?),
            }
        }
        let shown = some_of(senders.iter().map(Spanned::get_ref));
        Ok(context.origins.entry(offset).or_insert(Senders { origins, shown }.into()).clone())
    }

    /// An origin that no session can have is a mistake, which would shut its sender out.
    fn origin(&self, origin: &Origin, offset: usize) -> Result<Origin, Fault> {
        let Origin { node, port } = origin;
        let refuse = |cause| Err(fault(offset, cause));
        let Some(&position) = self.positions.get(node) else {
            return refuse(format!("`from` names {node}, but there is no [nodes.{node}]"));
        };
        match self.nodes[position].ports.get(port) {
            Some(details) if details.neighbour.is_none() => Ok(origin.clone()),
            _ => refuse(format!(
                "{origin} is no origin: that needs a terminal or a peer outside the file"
            )),
        }
    }
}

pub(super) fn forward(ForwardFile { listen, to }: &ForwardFile) -> Result<Forward, Fault> {
    match why_malformed(to.get_ref()) {
        Some(why) => Err(fault(at(to), format!("this forward leads nowhere: {why}"))),
        None => Ok(Forward {
            listen: listen.get_ref().clone(),
            to: to.get_ref().as_str().into(),
            at: at(listen),
        }),
    }
}
