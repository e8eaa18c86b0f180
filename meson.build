project(
  'lsscov', 'c', 'cython',
  version: '0.2.0',
  meson_version: '>=1.4',
  default_options: ['buildtype=release', 'c_std=gnu11'],
)

py = import('python').find_installation(pure: false)

install_subdir(
  'src/lsscov',
  install_dir: py.get_install_dir(),
  exclude_files: ['_kernels/meson.build'],
)
subdir('src/lsscov/_kernels')
