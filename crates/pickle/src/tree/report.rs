//! Telling the user what else the file holds.

use std::collections::{HashSet, VecDeque};

use tensorferry_store::{Notice, Outline, Result, Tensor, text};

use super::graph::{Access, Edge, Graph, TOP};
use super::root::Root;
use crate::arena::Value;

/// Outline entries for the top level, and for the level under each of them.
const OUTLINE_WIDTH: [usize; 2] = [64, 8];
/// More tensors than this side by side are the weights, which an outline need not repeat.
const LOOSE_TENSORS: usize = 8;
/// As many names as [`text::list`] shows.
const NAMED: usize = 8;

/// Tensors under the root that get no name.
pub(super) struct Unnamed {
    /// How they are held: aside, in unknown objects, or unlisted, in modules.
    access: Access,
    /// Those that a list would not show are empty.
    pub(super) paths: Vec<String>,
    has_matrix: bool,
    /// Scalars do not count.
    bytes: u64,
}

impl Unnamed {
    fn new(access: Access) -> Self {
        Self { access, paths: Vec::new(), has_matrix: false, bytes: 0 }
    }

    fn add(&mut self, path: String, tensor: &Result<Tensor>) {
        self.paths.push(path);
        if let Ok(tensor) = tensor
            && tensor.element_count() > 1
        {
            self.has_matrix |= tensor.shape().len() > 1;
            self.bytes = self.bytes.saturating_add(tensor.byte_len());
        }
    }

    /// `named_bytes` is the size of the tensors that were read.
    fn notice(self, named_bytes: u64) -> Notice {
        let (count, paths) = (text::count(self.paths.len(), "tensor"), text::list(self.paths));
        if self.access == Access::Unlisted {
            let message = format!("left out {count} that `state_dict()` omits: {paths}");
            return Notice::note(message).with_code("outside-state-dict");
        }
        let message = format!(
            "left out {count} inside Python objects that are not containers: {paths}; \
             `options.opener.root` can name such an object"
        );
        // A trainer's meters and settings hold scalars and short vectors. More may be weights.
        let may_be_weights = self.has_matrix || self.bytes > named_bytes / 100;
        let notice =
            if may_be_weights { Notice::incomplete(message) } else { Notice::warning(message) };
        notice.with_code("inside-objects")
    }
}

impl Graph<'_> {
    pub(super) fn outside_notice(&self, root: &Root) -> Result<Option<Notice>> {
        let outside = self.left_outside(root)?;
        let Some(path) = root.path.as_ref().filter(|_| !outside.is_empty()) else {
            return Ok(None);
        };
        let outside = text::list(outside);
        let message = format!(
            "read only `{path}`, and left out {outside}; `options.opener.root = .` reads the whole file"
        );
        Ok(Some(Notice::note(message).with_code("outside-root")))
    }

    /// What is lacking under the root, whose tensors have `named_bytes`.
    pub(super) fn notices_of_weights(&self, root: &Root, named_bytes: u64) -> Result<Vec<Notice>> {
        let unnamed = self.left_inside(root)?.into_iter();
        let mut notices: Vec<Notice> = unnamed.map(|group| group.notice(named_bytes)).collect();
        let parts = self.part_names(root.vertex)?;
        if !parts.is_empty() {
            let (count, names) = (text::count(parts.len(), "tensor"), text::folded_list(parts));
            let message = format!(
                "the file has only one rank's part of {count}: {names}; \
                 give its folder for the whole model"
            );
            notices.push(Notice::incomplete(message).with_code("rank-alone"));
        }
        Ok(notices)
    }

    pub(super) fn plain_values_notice(&self, root: &Root) -> Option<Notice> {
        // What a module holds without tensors is its layers without weights, which nobody misses.
        if !self.is_dict(root.vertex) {
            return None;
        }
        let mut names = Vec::new();
        for edge in self.edges(root.vertex) {
            let is_none = matches!(self.pickle.node(edge.child).value(), Value::None);
            let has_tensors = self.follow(edge, Access::Aside).is_some();
            if edge.access != Access::Listed || is_none || has_tensors {
                continue;
            }
            let is_shown = names.len() < NAMED;
            names.push(if is_shown {
                self.path(root.path.as_deref(), edge)
            } else {
                String::new()
            });
        }
        if names.is_empty() {
            return None;
        }
        let message = format!("left out values that are not tensors: {}", text::list(names));
        Some(Notice::note(message).with_code("plain-values-left-out"))
    }

    pub(super) fn is_dict(&self, vertex: usize) -> bool {
        !self.pickle.node(self.vertices[vertex].node).body().entries.is_empty()
    }

    /// The keys beside the way down to the root, those with tensors first.
    fn left_outside(&self, root: &Root) -> Result<Vec<String>> {
        let mut beside = Vec::new();
        for (index, (parent, path)) in root.ancestors.iter().enumerate() {
            let taken = root.ancestors.get(index + 1).map_or(root.vertex, |next| next.0);
            self.pickle.spend(self.edges(*parent).len())?;
            for edge in self.edges(*parent).iter().filter(|edge| self.target(edge) != Some(taken)) {
                let holder = self.follow(edge, Access::Aside);
                if holder.is_some() || edge.access == Access::Listed {
                    beside.push((holder, path.as_deref(), edge));
                }
            }
        }
        beside.sort_by_key(|(holder, ..)| holder.is_none());
        let mut names = vec![String::new(); beside.len()];
        for (name, (holder, parent, edge)) in names.iter_mut().zip(beside).take(NAMED) {
            *name = self.path(parent, edge);
            if let Some(holder) = holder {
                *name += &format!(" ({})", text::count(self.count_tensors(holder)?, "tensor"));
            }
        }
        Ok(names)
    }

    /// The tensors under the root that get no name.
    pub(super) fn left_inside(&self, root: &Root) -> Result<Vec<Unnamed>> {
        let read = self.access_as_root(root.vertex).unwrap_or(Access::Listed);
        let mut came_from: Vec<Option<(usize, &Edge)>> = vec![None; self.vertices.len()];
        let mut seen = vec![false; self.vertices.len()];
        root.ancestors.iter().for_each(|(vertex, _)| seen[*vertex] = true);
        seen[root.vertex] = false;
        let mut groups = [Access::Aside, Access::Unlisted].map(Unnamed::new);
        // What is read goes to the front, so that all of it is seen before anything that is left out.
        let mut queue = VecDeque::from([(root.vertex, None, None::<usize>)]);
        while let Some((vertex, way_in, group)) = queue.pop_front() {
            if std::mem::replace(&mut seen[vertex], true) {
                continue;
            }
            came_from[vertex] = way_in;
            if let (Some(group), Some(tensor)) = (group, &self.vertices[vertex].tensor) {
                let unnamed: &mut Unnamed = &mut groups[group];
                let paths = &unnamed.paths;
                let upwards = std::iter::successors(way_in, |(parent, _)| came_from[*parent]);
                let edges: Vec<_> =
                    upwards.take_while(|_| paths.len() < NAMED).map(|(_, edge)| edge).collect();
                let start = root.path.clone().filter(|_| paths.len() < NAMED);
                let path = edges
                    .iter()
                    .rev()
                    .fold(start, |path, edge| Some(self.path(path.as_deref(), edge)));
                unnamed.add(path.unwrap_or_default(), tensor);
            }
            self.pickle.spend(self.edges(vertex).len())?;
            for edge in self.edges(vertex) {
                let Some(child) = self.follow(edge, Access::Aside).filter(|&child| !seen[child])
                else {
                    continue;
                };
                let leaves_off =
                    (edge.access < read).then_some(usize::from(edge.access == Access::Unlisted));
                match group.or(leaves_off) {
                    None => queue.push_front((child, Some((vertex, edge)), None)),
                    group => queue.push_back((child, Some((vertex, edge)), group)),
                }
            }
        }
        Ok(groups.into_iter().filter(|group| !group.paths.is_empty()).collect())
    }

    /// The top level, unless it is only tensors, and the containers of tensors on the next.
    pub(super) fn outline(&self) -> Result<Vec<Outline>> {
        let is_tensor =
            |edge: &&Edge| self.target(edge).is_some_and(|vertex| self.is_tensor(vertex));
        let (tensors, mut shown): (Vec<&Edge>, Vec<&Edge>) = self
            .edges(TOP)
            .iter()
            .filter(|edge| edge.access >= Access::Attribute)
            .partition(is_tensor);
        if !shown.is_empty() && tensors.len() <= LOOSE_TENSORS {
            shown.extend(tensors);
        }
        shown.sort_by_key(|edge| self.follow(edge, Access::Aside).is_none());
        shown.truncate(OUTLINE_WIDTH[0]);
        // Edges lie in the order of the file.
        shown.sort_by_key(|&edge| std::ptr::from_ref(edge));

        let mut outline = Vec::new();
        for edge in shown {
            let entry = self.outline_entry(None, edge)?;
            let path = entry.path.clone();
            outline.push(entry);
            let inner =
                self.follow(edge, Access::Attribute).map_or(&[][..], |vertex| self.edges(vertex));
            self.pickle.spend(inner.len())?;
            let nested = inner
                .iter()
                .filter(|edge| self.follow(edge, Access::Attribute).is_some() && !is_tensor(edge));
            for edge in nested.take(OUTLINE_WIDTH[1]) {
                outline.push(self.outline_entry(Some(&path), edge)?);
            }
        }
        Ok(outline)
    }

    fn outline_entry(&self, parent: Option<&str>, edge: &Edge) -> Result<Outline> {
        let vertex = self.target(edge);
        let summary = match vertex.and_then(|vertex| self.vertices[vertex].tensor.as_ref()) {
            Some(Ok(tensor)) => format!("{} {:?}", tensor.dtype(), tensor.shape()),
            Some(Err(_)) => "damaged tensor".into(),
            None => self.pickle.node(edge.child).summary(),
        };
        let tensors = vertex.map_or(Ok(0), |vertex| self.count_tensors(vertex))?;
        Ok(Outline::new(self.path(parent, edge), summary, tensors))
    }

    /// A container that is there twice counts once, which keeps this linear.
    fn count_tensors(&self, top: usize) -> Result<usize> {
        let Some(access) = self.vertices[top].reach else { return Ok(0) };
        let (mut pending, mut seen, mut count) = (vec![top], HashSet::from([TOP, top]), 0);
        while let Some(vertex) = pending.pop() {
            if self.is_tensor(vertex) {
                count += 1;
                continue;
            }
            self.pickle.spend(self.edges(vertex).len())?;
            let children = self.edges(vertex).iter().filter_map(|edge| self.follow(edge, access));
            pending.extend(children.filter(|&child| self.is_tensor(child) || seen.insert(child)));
        }
        Ok(count)
    }
}
